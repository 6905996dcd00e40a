# Defines `place FOLDER...`, which writes the files that came with a script, and confirms that each FOLDER holds
# no others. It fails wherever the result might differ from an upload's: if anything is in a file's way, or the
# image lacks a tool. An upload must then follow.

export -n TRIALYARD_FILES

# shellcheck disable=SC2206,SC2086 # The listing and the lists of paths are meant to be split at spaces.
place() {
  local LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH IFS=' '
  local entries=($TRIALYARD_FILES) folders=() files=() modes=() at path mode
  # 3 is a verifier's private group, in private_logs.py.
  ((${#entries[@]} && (GROUPS[0] == 0 || GROUPS[0] == 3))) || return
  for ((at = 0; at < ${#entries[@]}; at += 3)); do
    path=${entries[at + 1]}
    [[ -L $path ]] && return 1
    if [[ ${entries[at + 2]} == d ]]; then
      [[ -d $path ]] || folders+=("$path")
    else
      [[ ! -e $path ]] || return
      [[ -d ${path%/*}/ ]] || folders+=("${path%/*}")
      files+=("$at")
    fi
    # shellcheck disable=SC2004 # The subscript is the mode, as the listing spells it.
    modes[${entries[at]}]+=" $path"
  done
  umask 022
  ((${#folders[@]} == 0)) || mkdir -p -- "${folders[@]}" || return
  # Opened to read too, so that a pipe which is put there meanwhile cannot block.
  for at in "${files[@]}"; do : 1<>"${entries[at + 1]}" || return; done
  for mode in "${!modes[@]}"; do ((mode == 644)) || chmod "$mode" ${modes[mode]} || return; done
  # Those programs are the image's, and may be the agent's. From here on, builtins only.
  confirm_placed "$@" || return
  for at in "${files[@]}"; do printf %b "${entries[at + 2]:1}" 1<>"${entries[at + 1]}" || return; done
} 2>/dev/null

confirm_placed() {
  local at path folders=("$@") listed=' ' held
  for ((at = 0; at < ${#entries[@]}; at += 3)); do
    path=${entries[at + 1]} listed+="${entries[at + 1]} "
    [[ ! -L $path && -O $path && -G $path ]] && { [[ -x $path ]] || ((entries[at] == 644)); } || return
    if [[ ${entries[at + 2]} == d ]]; then
      [[ -d $path ]] && folders+=("$path") || return
    else
      [[ -f $path && ! -s $path ]] || return
    fi
  done
  (($#)) || return 0
  shopt -s dotglob nullglob
  for path in "${folders[@]}"; do
    [[ -d $path && ! -L $path && ! -L ${path%/*} ]] || return
    for held in "$path"/*; do [[ $held != *' '* && $listed == *" $held "* ]] || return; done
  done
}
