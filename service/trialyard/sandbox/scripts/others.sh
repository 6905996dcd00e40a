# Succeeds if a process is running besides this script and what keeps the sandbox alive.

read -r _ _ _ _ before </proc/loadavg
for process in /proc/[0-9]*; do
  status= limits= program= flags=
  {
    read -rd '' status <"$process/status"
    read -rd '' limits <"$process/limits"
    { read -rd '' program && read -rd '' flags; } <"$process/cmdline"
  } 2>/dev/null
  [[ $process == "/proc/$$" || ! $status || ($status == *$'State:\tZ'* && $status == *$'Threads:\t1\n'*) ]] && continue
  # All that a step has started has a limit on file locks, whatever it calls itself.
  [[ $limits =~ file\ locks\ +unlimited\ +unlimited && ($program == /.trialyard-pod/* || "$program $flags" == 'bash -pc') ]] || exit 0
done
# A scan misses a process that keeps replacing itself.
read -r _ _ _ _ after </proc/loadavg
[[ $before != "$after" ]]
