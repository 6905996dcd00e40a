# Takes no arguments, and says in its exit code what is running besides Trialyard's own processes:
#
#   0  nothing
#   3  only processes that can never have CAP_SETPCAP
#   4  some other process

found=0
read -r _ _ _ _ before </proc/loadavg
for process in /proc/[0-9]*; do
  status='' limits='' program='' flags=''
  {
    read -rd '' status <"$process/status"
    read -rd '' limits <"$process/limits"
    { read -rd '' program && read -rd '' flags; } <"$process/cmdline"
  } 2>/dev/null
  [[ $process == "/proc/$$" || ! $status || ($status == *$'State:\tZ'* && $status == *$'Threads:\t1\n'*) ]] && continue
  # All that a step has started has a limit on file locks, whatever it calls itself. `cat` copies a step's output.
  if [[ $limits =~ file\ locks\ +unlimited\ +unlimited ]]; then
    case "$program $flags" in 'bash -pc' | 'cat ' | /.trialyard-pod/*) continue ;; esac
  fi
  [[ $status =~ CapBnd:.([0-9a-f]+) ]] && ((!(16#${BASH_REMATCH[1]} >> 8 & 1))) || exit 4
  found=3
done
# A scan misses a process that keeps replacing itself.
read -r _ _ _ _ after </proc/loadavg
((found)) || [[ $before == "$after" ]] || exit 4
exit "$found"
