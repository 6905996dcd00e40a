# Gives WORKDIR to OWNER, and records its first owner in the file NOTE. With an empty OWNER, it gives WORKDIR back.
#
#   WORKDIR NOTE OWNER

PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
workdir=$1 note=$2 owner=$3

if [[ $owner ]]; then
  mkdir -p -- "$workdir" "${note%/*}" && cd -P -- "$workdir" || exit
  [[ -s $note ]] || printf '%s %s' "$(stat -c %u:%g .)" "$PWD" >"$note" || exit
fi
# By the noted path, since the agent may have put a link in its place.
IFS= read -rd '' line <"$note"
first=${line%% *} workdir=${line#* }
# Whoever owned the root folder would own the programs that the tests use.
[[ $workdir == / || ! -d $workdir ]] || chown -Rh -- "${owner:-$first}" "$workdir"
