# Leaves each FOLDER empty and real, whatever the agent made of it, and confirms that.
#
#   RECEIPT FOLDER...
#
# RECEIPT is a file that says it has been done. A call that the engine delayed, from a worker that has
# since been replaced, must not empty /tests under a running verifier.
#
# If files came with it, it then places them, or asks for their upload with the exit code 75. The
# code 76 says that another call has placed them, and so may have started the verifier.

receipt=$1
shift

# The call of a worker that was killed may still be at work.
take_turn() {
  local - turn=0 unnamed=0 holder status
  set -C
  until echo "$BASHPID" >"$receipt.$turn" || [[ -e $receipt || ! -f $receipt.$turn ]]; do
    status=
    read -r holder <"$receipt.$turn" && read -rd '' status <"/proc/$holder/status"
    if [[ $status && $status != *$'State:\tZ'* ]] || { [[ ! $holder ]] && ((unnamed++ < 50)); }; then
      read -rt 0.02 _ <> <(:)
    else
      ((turn++))
    fi
  done
} 2>/dev/null

take_turn
if [[ -e $receipt ]]; then
  declare -F place >/dev/null || exit 0
  [[ -s $receipt ]] && exit 76
  exit 75
fi

PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
shopt -s dotglob nullglob

empty() {
  local folder parent left
  for folder; do
    parent=${folder%/*}
    if [[ $parent && (-L $parent || (-e $parent && ! -d $parent)) ]]; then
      rm -f -- "$parent" || return
    fi
  done
  # A mount point can be emptied but not removed, so the check below decides, not rm.
  rm -rf -- "$@" || (($? < 126)) || return 127
  mkdir -p -- "$@" || return
  for folder; do
    left=("$folder"/*)
    if [[ -L $folder || ! -d $folder ]] || ((${#left[@]})); then
      echo "$folder could not be emptied" >&2
      return 1
    fi
  done
}

empty_or_exit() {
  empty "$@" 2>/dev/null && return
  # A process that the agent left may be writing there, and must not turn its score into a fault of ours.
  kill -STOP -1 2>/dev/null
  empty "$@"
  local result=$?
  kill -CONT -1 2>/dev/null
  ((result == 0)) || exit "$result"
}

empty_or_exit "$@"
if ! declare -F place >/dev/null; then
  : >"$receipt"
elif place "$@"; then
  echo placed >"$receipt"
else
  [[ -z $TRIALYARD_FILES ]] || empty_or_exit "$@"
  : >"$receipt" && exit 75
fi
