# Prints "DEVICE:INODE LINKS BLOCKS" for each file that has changed since the file $1 was written.

PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
# BusyBox knows only the time that a file claims to have.
newer=-cnewer
find / -maxdepth 0 "$newer" "$1" >/dev/null 2>&1 || newer=-newer
find / \( -path /proc -o -path /sys -o -path /dev -o -path '/.trialyard*' ! -path '*/logs*' -type f \) -prune \
  -o "$newer" "$1" -exec stat -c '%d:%i %h %b' {} + 2>/dev/null
exit 0
