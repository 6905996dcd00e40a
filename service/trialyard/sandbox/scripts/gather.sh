# Defines `gather`, with no arguments. It prints the files under /logs if they are a few short texts, then `gathered`.
# Anything else is left to the engine, and so are artifacts, whose owners and times are kept. It uses builtins only.

# shellcheck disable=SC2030 # Only gather_folder reads these limits, within this subshell.
gather() (
  room=16384 slots=32
  shopt -s dotglob nullglob
  # Bash lists a whole folder before anything can count it, and the agent decides how long that list is.
  ulimit -c 0 -d 4096 -t 1 && gather_folder /logs && echo gathered
) 2>/dev/null

# shellcheck disable=SC2031,SC1003 # It runs in gather's subshell, and '\' is a plain backslash.
gather_folder() {
  local path='' text
  [[ -d $1 && ! -L $1 && -r $1 && -x $1 ]] || return
  for path in "$1"/*; do
    [[ $path != *[!A-Za-z0-9_./-]* && $path != /logs/artifacts/* && ! -L $path ]] && ((slots-- > 0)) || return
    if [[ -d $path ]]; then
      gather_folder "$path" || return
      continue
    fi
    [[ -f $path && -r $path && ! -x $path ]] || return
    # `read` succeeds at a NUL or when the room is used up, and fails at the end of the file.
    { ! IFS= read -rd '' -n $((room + 1)) text; } <"$path" || return
    ((room -= ${#text}))
    text=${text//'\'/'\b'}
    text=${text//$'\n'/'\n'}
    printf 'file %s %s\n' "$path" "$text"
  done
  # A pattern that runs out of memory silently matches nothing. `compgen` gives 1 only for a folder that is empty.
  [[ $path ]] || { compgen -f -- "$1/" >/dev/null; (($? == 1)); }
}
