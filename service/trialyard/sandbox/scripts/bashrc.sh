# Defines `load_bashrc KEPT...`, which adopts the variables that ~/.bashrc exports, but for the names in KEPT.
#
# The file runs in a shell of its own, since it may end, hang or set options. That shell is interactive, because most
# such files return at once in any other.

load_bashrc() {
  local entry folder folders file=() before=$PATH
  local report='for name in $(compgen -e); do printf "%s=%s\0" "$name" "${!name}"; done >&9; printf "\0" >&9'
  # Root's, for an agent that was given another user.
  [[ -f $TRIALYARD_RUN/bashrc ]] && file=(--rcfile "$TRIALYARD_RUN/bashrc")
  while IFS= read -rd '' -t 30 entry && [[ $entry ]]; do
    case ${entry%%=*} in
      _ | BASH* | HOME | OLDPWD | PS1 | PWD | SHELLOPTS | SHLVL | TRIALYARD_* | *_proxy | *_PROXY) ;;
      *) [[ " $* " == *" ${entry%%=*} "* ]] || export "${entry?}" ;;
    esac
  done < <(exec bash "${file[@]}" -ic "$report" 9>&1 </dev/null >/dev/null 2>&1)
  kill -KILL $! 2>/dev/null
  IFS=: read -ra folders <<<"$before"
  for folder in "${folders[@]}"; do
    [[ :$PATH: == *":$folder:"* ]] || PATH+=:$folder
  done
  # Where pip, pipx and uv put a user's tools, as a login shell would have it.
  [[ :$PATH: == *":$HOME/.local/bin:"* ]] || PATH=$HOME/.local/bin:$PATH
}
