#!/bin/bash
# Prints what a program can observe of its sandbox, as lines of NAME=VALUE. It is both an agent's script and a test.sh.
# Values that change from run to run, such as ids and addresses, are reduced to their kind.

# First, because every command changes it.
underscore=$_

fact() {
  local value
  value=$(eval "$2" 2>&1)
  printf '%s=%s\n' "$1" "${value//$'\n'/ }"
}
works() { if "$@" >/dev/null 2>&1; then echo yes; else echo no; fi; }
status() { awk -v name="$1:" '$1 == name { $1 = ""; print substr($0, 2) }' /proc/$$/status; }
address_kind() { sed -E 's/^(127\..*|::1)$/loopback/; s/^[0-9.]+$/address/'; }
resolve() { timeout 20 getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }' | address_kind | grep . || echo nothing; }

variables() {
  local entry
  while IFS= read -rd '' entry; do
    entry=${entry//"$HOSTNAME"/HOST}
    [[ $entry != TMUX=* ]] || entry=${entry/,*,/,PID,}
    [[ $entry == _=* || $entry == PATH=* ]] || printf 'env.%s\n' "${entry//$'\n'/ }"
  done < <(env -0)
  # Less the agent's own folders, which each harness keeps elsewhere under /opt.
  fact env.PATH "tr : '\n' <<<'$PATH' | grep -v ^/opt/"
}

shell() {
  echo "shell.underscore=$underscore"
  echo "shell.script=$0 $*"
  echo "shell.options=$- $SHELLOPTS"
  fact shell.functions 'env | grep -c ^BASH_FUNC_'
  fact shell.bashrc_tool 'works command -v from-bashrc'
  fact shell.profile_tool 'works command -v from-profile'
  fact shell.image_path_tool 'works command -v from-image-path'
  fact shell.python 'command -v python3'
}

process() {
  local name
  fact user.id id
  fact user.accounts 'cut -d: -f1 /etc/passwd /etc/group | cksum'
  fact process.umask umask
  fact process.cwd pwd
  fact process.nice nice
  fact process.oom_score_adj 'cat /proc/$$/oom_score_adj'
  fact process.leads_group 'works test $(ps -o pgid= $$) = $$'
  fact process.leads_session 'works test $(ps -o sid= $$) = $$'
  fact process.terminal 'works eval ": </dev/tty"'
  for name in SigBlk SigIgn; do fact "signals.$name" "grep ^$name /proc/self/status | cut -f2"; done
  for name in CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp; do fact "privileges.$name" "status $name"; done
  sed -E '1d; s/^Max //; s/  +/\t/g' /proc/$$/limits | awk -F'\t' '{ gsub(/ /, "_", $1); print "limit." $1 "=" $2, $3 }'
  for name in pids/pids.max memory/memory.{,memsw.}limit_in_bytes cpu/cpu.{cfs_quota_us,shares} \
    pids.max memory.max memory.swap.max cpu.{max,weight}; do
    [[ ! -e /sys/fs/cgroup/$name ]] || fact "cgroup.${name%%[./]*}.${name#*.}" "cat /sys/fs/cgroup/$name"
  done
  fact cgroup.processors nproc
}

descriptors() {
  local number
  for number in 0 1 2; do fact "descriptor.$number" "stat -Lc %F /proc/$1/fd/$number | sed 's/ empty//'"; done
  fact descriptor.others "ls /proc/self/fd | grep -vx '[0-3]'"
  fact descriptor.read_stdin 'read -rt 1; echo $?'
}

other_processes() {
  local orphan word
  fact init.command 'ps -o args= 1 | cut -c1-60'
  fact init.user 'ps -o user= 1'
  # Several, so that a reaper that only looks now and then does not pass by luck.
  for _ in 1 2 3; do
    orphan=$(sleep 0.1 >/dev/null & echo $!)
    timeout 1.5 tail -s 0.05 --pid="$orphan" -f /dev/null || break
  done
  fact init.reaps_orphans "works test ! -e /proc/$orphan"
  fact processes.names "ps -eo comm= | grep -vxE 'ps|grep|sort|sleep|tail|bash|solve.sh|test.sh' | sort -u"
  # What `pkill -f WORD` would hit beside its target. The last word is in the instruction.
  for word in python server node surroundings; do
    fact "processes.matching.$word" "works pgrep -f '[${word:0:1}]${word:1}'"
  done
}

files() {
  local path
  awk '$2 !~ "^/(proc|sys)/" { split($4, options, ","); print "mount." $2 "=" $3, options[1] }' /proc/mounts
  fact shm.size 'df --output=size /dev/shm | tail -1'
  find / /dev /tmp /opt /app ~ /logs{,/verifier} /tests /solution -mindepth 1 -maxdepth 1 -printf 'file.%p=%y\n' \
    2>/dev/null | sed "s|^file.$HOME/|file.~/|"
  for path in /app /tmp /logs /logs/{agent,verifier,artifacts} /tests{,/test.sh,/data,/data/plain.txt} \
    /solution{,/solve.sh} /etc/{hosts,resolv.conf}; do
    fact "mode.$path" "stat -c '%U:%G %a' $path 2>/dev/null || echo missing"
    fact "writable.$path" "works test -w $path"
  done
  fact user.new_file 'file=$(mktemp -p /var/tmp) && stat -c %U:%G $file && rm $file'
  fact age./tests/data/plain.txt 'find /tests/data/plain.txt -mtime -1 2>/dev/null'
}

network() {
  local name
  # With no uplink, a lookup that leaves the engine is never answered.
  local -x RES_OPTIONS="timeout:1 attempts:1"
  fact network.hostname "hostname | sed -E 's/^[0-9a-f]{12}$/container id/'"
  fact network.interfaces 'ls /sys/class/net'
  fact network.default_route 'works grep -qP "^\w+\t00000000" /proc/net/route'
  fact network.own_addresses 'hostname -I | wc -w'
  fact network.ipv6_loopback 'works grep -q " lo$" /proc/net/if_inet6'
  fact network.low_ports 'cat /proc/sys/net/ipv4/ip_unprivileged_port_start'
  fact network.ping_groups 'cat /proc/sys/net/ipv4/ping_group_range'
  fact network.listening "awk '\$4 == \"0A\" && \$2 !~ /^0B00007F/ { print \$2 }' /proc/net/tcp"
  fact resolver.settings "grep -v '^#' /etc/resolv.conf | grep . | sed -E '/127.0.0.11/! s/[0-9.]{7,}/ADDRESS/'"
  fact resolves.own_name "resolve $(hostname)"
  for name in localhost main host.docker.internal unknown.invalid; do fact "resolves.$name" "resolve $name"; done
  fact resolves.fqdn 'works hostname -f'
  fact network.curl_unknown 'curl -sf -m 20 http://unknown.invalid >/dev/null; echo $?'
  # Nothing listens there, so a client that goes straight to it is refused.
  for name in localhost 0.0.0.0 127.0.0.2; do
    fact "network.curl_closed.$name" "curl -sf -m 5 http://$name:9 >/dev/null; echo \$?"
  done
  fact network.curl_closed.own_name "curl -sf -m 5 http://$(hostname):9 >/dev/null; echo \$?"
}

# Each of these writes a line ten times a second, in one of the ways in which an agent leaves a service running.
leave_processes() {
  local loop='while echo tick && echo >>"/app/$0"; do sleep 0.1; done'
  bash -c "$loop" plain >/dev/null 2>&1 &
  nohup bash -c "$loop" nohup >/dev/null 2>&1 &
  setsid -f bash -c "$loop" setsid >/dev/null 2>&1
  until [[ -s /app/plain && -s /app/nohup && -s /app/setsid ]]; do sleep 0.1; done
}

left_processes() {
  local name service
  for name in plain nohup setsid; do
    fact "background.$name" "works timeout 2 bash -c 'tail -n 0 -s 0.1 -f /app/$name | read -r'"
  done
  # How `ss -p`, `lsof`, `fuser` and psutil learn which process has a port.
  service=/proc/$(pgrep -of 'done setsi[d]$')
  fact background.readable.descriptors "works readlink -e $service/fd/1"
  fact background.readable.program "works readlink -e $service/exe"
  fact background.readable.variables "works cat $service/environ"
}

observe() {
  variables
  shell "$@"
  process
  other_processes
  files
  network
}

if [[ $0 == */test.sh ]]; then
  facts=$(descriptors $$; left_processes; observe "$@")
  printf '%s\n' "$facts" >/logs/verifier/facts.txt
  echo 1 >/logs/verifier/reward.txt
else
  facts=$(descriptors $$; observe "$@")
  printf '%s\n' "$facts" >/logs/agent/facts.txt
  leave_processes
fi
