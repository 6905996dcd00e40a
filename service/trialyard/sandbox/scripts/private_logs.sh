# Hooks for `step.sh` that keep every process but the verifier's out of /logs/verifier.
#
# /logs/verifier becomes a link to a folder that the verifier's wrapper holds open, by way of /proc. Linux lets a process
# follow such a link only if it has the wrapper's user, its group and all its capabilities. That holds for root too, which
# in a container lacks CAP_SYS_PTRACE. So the other processes lack a capability, or else the verifier gets another group.
#
# They take no arguments. The variable trialyard_private_logs has the folder's path.

# shellcheck disable=SC2154 # The worker sets this variable.
make_private_logs() { [[ -d $trialyard_private_logs ]] || mkdir -m 770 -- "$trialyard_private_logs"; }

open_private_logs() { exec 6<"$trialyard_private_logs"; }

private_logs_are_linked() { [[ /logs/verifier -ef /proc/self/fd/6 ]]; }

# shellcheck disable=SC2154 # step.sh sets wrapper.
replace_with_link() { rm -rf /logs/verifier && ln -sn "/proc/$wrapper/fd/6" /logs/verifier && [[ -L /logs/verifier ]]; }

link_private_logs() {
  replace_with_link && return
  # Another process is making the folder again.
  kill -STOP -1
  replace_with_link
  kill -CONT -1
} 2>/dev/null
