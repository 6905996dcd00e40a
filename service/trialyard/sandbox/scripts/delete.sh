# Deletes files and folders. Its argument is a file that lists their paths, each ended by a NUL.

PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
while IFS= read -rd '' path; do
  rm -rf -- "$path" || exit
done <"$1"
