# A hook for `step.sh` that starts a command without CAP_SETPCAP, which hardly any program needs, if the image can.
# A verifier keeps it, and that is enough to keep the command's processes out of its private logs.

exec_confined() {
  set -- /usr/bin/setpriv --inh-caps=-setpcap --bounding-set=-setpcap -- "$@"
  ((EUID == 0)) && "${@:1:3}" /bin/true 2>/dev/null && exec "$@"
}
