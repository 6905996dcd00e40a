# Copies tmux into the folder $1 with its libraries, its loader and a locale, so that it runs in any task's image.
# A sandbox gets that folder as /opt/trialyard/tmux, and its file `tmux` on its PATH.
set -euo pipefail
folder=$1

if ! command -v tmux >/dev/null; then
  trap 'echo "This agent needs tmux, which could not be installed. Set driver_image to an image that has it."' ERR
  apt-get update
  apt-get install --yes --no-install-recommends tmux
  trap - ERR
fi

mkdir -p "$folder/locale"
cp -L "$(command -v tmux)" "$folder/program"
ldd "$folder/program" | grep -o '/[^ ]*' | xargs cp -Lt "$folder"
mv "$folder"/ld-linux* "$folder/loader"
# tmux refuses to start without a UTF-8 locale that its own C library can read.
cp -rL /usr/lib/locale/C.[uU][tT][fF]* "$folder/locale"

cat >"$folder/config" <<'END'
set-environment -gu LOCPATH
source-file -q /etc/tmux.conf ~/.tmux.conf
END
cat >"$folder/tmux" <<'END'
#!/bin/sh
here=/opt/trialyard/tmux
LOCPATH=$here/locale exec $here/loader --library-path $here $here/program -f $here/config "$@"
END
chmod -R a+rX "$folder"
chmod 755 "$folder/tmux"
