#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The daemon's command line: good and bad options, and going into the background.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/mount.sh"

# refused PART ARGUMENT...: the daemon fails, says PART, and leaves no mount.
refused() {
	local status=0

	OUTPUT=$("$GPUMEMFS" "${@:2}" 2>&1) || status=$?
	((status == 1 || status == 2)) || fail "'${*:2}' gave $status: $OUTPUT"
	assert_contains "$1" "$OUTPUT"
	! mount_present || fail "'${*:2}' left a mount"
}

# Mounts in the background. The pipe would hang this if the daemon kept it.
start_detached() {
	mount_prepare
	assert_status 0 "$GPUMEMFS" "$@"
	mount_present
}

stop_detached() {
	fusermount3 -u "$MNT" 2>/dev/null || umount "$MNT"
	eventually test ! -e "$MNT.socket"
}

test_returns_once_the_mount_works() {
	mount_prepare
	start_detached mount -o "$MOUNT_OPTIONS,split=8M:16M,swap=32M"
	echo data >"$MNT/dev1/a"
	assert_eq data "$(<"$MNT/dev1/a")"
	[[ $OUTPUT == *dev0*8\ MiB*dev1*16\ MiB* && $OUTPUT == *swap*32\ MiB* ]] || fail "$OUTPUT"
	stop_detached
}

test_takes_what_mount_and_fstab_pass() {
	mount_prepare
	start_detached gpus "$MNT" -o rw,defaults,noatime,nodev,nosuid,noexec,nofail,_netdev,noauto \
		-o "x-systemd.automount,noiversion,nomand,silent,$MOUNT_OPTIONS" -osize=8M
	assert_contains "gpus $MNT fuse.gpumemfs rw,nosuid,nodev,noexec,noatime" "$(</proc/self/mounts)"
	assert_eq 8388608 "$(mount_stat 0 limit_bytes)"
	stop_detached
}

test_read_only() {
	mount_start ro
	LC_ALL=C assert_status 1 touch "$MNT/dev0/a"
	assert_contains "Read-only file system" "$OUTPUT"
	mount_stop
}

test_sizes_as_people_type_them() {
	local size

	for size in 512M 512m 512MiB 512MB 0.5G 524288k 536870912 12.5%; do
		mount_start "emu_memory=4GB,size=$size"
		assert_eq 536870912 "$(mount_stat 0 limit_bytes)"
		mount_stop
	done
}

test_bad_option_is_named_with_what_it_accepts() {
	local option accepts

	mount_prepare
	while read -r option accepts; do
		refused "${option%%=*}" "$MNT" -o "$MOUNT_OPTIONS,$option"
		assert_contains "$accepts" "$OUTPUT"
	done <<-END
		size=lots 512M
		size= 512M
		size 512M
		size=-1G 512M
		size=99999999999T 512M
		size=101% %
		size=900T
		swap=1X 512M
		headroom=1.2.3G 512M
		headroom=900T
		split=1G::1G :
		wait=soon seconds
		wait=-1 seconds
		share=all readers
		copy_streams=0 4
		copy_streams=5 4
		threads=0 1
		min_sms=few
		devices= UUID
		emu_devices=0 1
		emu_memory=0
		sync_copies=perhaps
		remount sys/devN/limit
		colour=red
	END
}

test_more_than_the_gpu_has() {
	mount_prepare
	refused "give less, or a share such as 80%" "$MNT" -o "$MOUNT_OPTIONS,size=8T"
}

test_bad_driver() {
	mount_prepare
	echo 'not a library' >broken.so
	refused "$PWD/broken.so" "$MNT" -o "$MOUNT_OPTIONS,driver=$PWD/broken.so"
	refused libm.so.6 "$MNT" -o "$MOUNT_OPTIONS,driver=libm.so.6"
}

test_auto_says_that_it_took_the_emulator() {
	[[ ! -e /dev/nvidiactl ]] || skip "there is a GPU"
	mount_start driver=auto,size=8M
	assert_contains emulator "$(<"$MOUNT_LOG")"
	mount_stop
}

test_bad_mount_point() {
	mount_prepare
	touch file
	refused "missing: No such file or directory; make it" missing -o "$MOUNT_OPTIONS"
	refused "options go after -o" "$MNT" size=8M
	refused "file: Not a directory; name" file -o "$MOUNT_OPTIONS"
	refused directory -o "$MOUNT_OPTIONS"
	refused "" one two "$MNT" -o "$MOUNT_OPTIONS"
}

test_second_daemon_leaves_the_first_alone() {
	mount_start size=8M
	echo data >"$MNT/dev0/a"
	! "$GPUMEMFS" "$MNT" -o "$MOUNT_OPTIONS" 2>second.log || fail "it mounted over the first"
	assert_contains "$MNT" "$(<second.log)"
	assert_eq data "$(<"$MNT/dev0/a")"
	mount_stop
}

# A full pipe holds the slow one at its first message, once it has loaded the driver.
test_slow_daemon_leaves_a_quicker_one_alone() {
	local slow

	mount_prepare
	mkfifo pipe
	exec 5<>pipe
	dd if=/dev/zero of=pipe bs=4096 oflag=nonblock 2>/dev/null || true
	"$GPUMEMFS" "$MNT" -f -o "$MOUNT_OPTIONS,socket=$SCRATCH/slow.socket" 2>pipe &
	slow=$!
	eventually grep -q libcuda "/proc/$slow/maps"
	mount_start size=8M
	assert_status 0 timeout 20 grep -aq "already mounted" pipe
	! wait "$slow" || fail "it mounted over the other"
	mount_stop
}

test_detached_daemon_leaves_its_successor_alone() {
	local first

	mount_start "size=8M,socket=$SCRATCH/first.socket"
	first=$MOUNT_PID
	exec 5>"$MNT/dev0/a"
	fusermount3 -uz "$MNT" 2>/dev/null || umount -l "$MNT"
	mount_start size=8M 5>&-
	echo data >"$MNT/dev0/b"
	kill "$first"
	wait "$first" || fail "the first daemon's status was $?"
	assert_eq data "$(cat "$MNT/dev0/b")"
	mount_stop
}

test_help_and_version() {
	local option

	assert_status 0 "$GPUMEMFS" --version
	assert_contains gpumemfs "$OUTPUT"
	assert_status 0 "$GPUMEMFS" --help
	for option in driver devices size headroom split min_sms swap swap_dir wait share threads; do
		assert_contains "$option=" "$OUTPUT"
	done
}

tap_main "$@"
