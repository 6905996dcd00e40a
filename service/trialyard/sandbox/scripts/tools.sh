# Copies the programs that `pod.sh` uses into the folder $1, with their libraries and their loader, so that they need
# nothing from a task's image.

set -e
cd "$1"
programs=()
for name in bash chmod env head mkdir setpriv tar; do
  programs+=("$(type -P "$name")") || { echo "the proxy_image has no $name" >&2 && exit 1; }
done
declare -A libraries
while read -r first arrow path _; do
  [[ $arrow == '=>' ]] && libraries[$path]=
  [[ $first == /*/ld-* ]] && loader=$first
done < <(ldd "${programs[@]}")
cp -L "${programs[@]}" "${!libraries[@]}" .
cp -L "$loader" loader
chmod 755 .
