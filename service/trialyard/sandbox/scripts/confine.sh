# Defines the hook `exec_confined COMMAND...` for `step.sh`. If the image can, it starts COMMAND without CAP_SETPCAP,
# which hardly any program needs. A verifier keeps it, and that keeps the command's processes out of its private logs.

exec_confined() {
  set -- /usr/bin/setpriv --inh-caps=-setpcap --bounding-set=-setpcap -- "$@"
  ((EUID == 0)) && "${@:1:3}" /bin/true 2>/dev/null && exec "$@"
}
