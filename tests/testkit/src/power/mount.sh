#!/bin/sh
# Usage: unshare --mount mount.sh FOLDER BOOT_ID_FILE <>/dev/fuse
set -e
mount --internal-only --no-canonicalize -t fuse -o fd=0,rootmode=40000,user_id=0,group_id=0 disk "$1"
mount --bind "$2" /proc/sys/kernel/random/boot_id
