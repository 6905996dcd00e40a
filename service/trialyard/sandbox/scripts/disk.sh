# Hooks for `step.sh` that watch the free space of the sandbox's disk while a command runs, with or without a worker.
# They take no arguments.

# Keeps two numbers in a file: the free MiB, and 1 if the disk has been full. A full disk still lets it be overwritten.
# shellcheck disable=SC2154 # step.sh sets folder and leader.
sample_disk() {
  local free=0 was_full=0 blocks size inodes free_inodes
  read -r _ was_full <"$folder/disk"
  nap 100
  while marked "$leader"; do
    if read -r blocks size inodes free_inodes < <(stat -f -c '%a %S %c %d' /); then
      free=$((blocks * size >> 20))
      ((free < 16 || (inodes > 0 && free_inodes < 16))) && was_full=1
    fi
    # A quota shows only in a write.
    ((was_full)) || ! is_disk_full || was_full=1
    printf '%12d %d\n' "$free" "$was_full" 1<>"$folder/disk"
    nap $(((free || was_full) && free < 2048 ? 50 : 200))
  done
}

report_disk() {
  local line=
  [[ -f $folder/disk ]] && read -rn 20 line <"$folder/disk"
  [[ $line =~ ^([0-9]+)\ ([01])$ && $line != "$last_sample" ]] || return 0
  last_sample=$line
  # Two zeros say that there has been no sample.
  ((BASH_REMATCH[1] || BASH_REMATCH[2])) && echo "free ${BASH_REMATCH[1]}"
  ((BASH_REMATCH[2] == 0)) || echo full
} >&2
