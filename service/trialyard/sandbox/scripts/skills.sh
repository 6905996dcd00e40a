# Copies the skills in the image's folder $1 into the folder $2, which has those of the job.

PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
for skill in "$1"/*/; do
  skill=${skill%/}
  # A skill of the job takes the place of one with the same name.
  [[ ! -d $skill || -e $2/${skill##*/} ]] || cp -RL -- "$skill" "$2/" || exit
done
chmod -R a+rX -- "$2"
