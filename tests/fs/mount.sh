# shellcheck shell=bash
# SPDX-License-Identifier: Apache-2.0
# mount.h for bash. Source it instead of tests/tap.sh.

# shellcheck source=tests/tap.sh
. "$(dirname "${BASH_SOURCE[0]}")/../tap.sh"

GPUMEMFS=$BUILDDIR/fs/gpumemfs

on_gpu() {
	[[ ${GPUMEM_TEST_DRIVER-} == cuda ]]
}

# eventually COMMAND...: whether it succeeds within ten seconds or so.
eventually() {
	local end=$((SECONDS + 10 * ${GPUMEM_TEST_TIME_SCALE:-1}))

	until "$@"; do
		((SECONDS < end)) || return 1
		sleep 0.01
	done
}

# Makes the mount point $MNT, and sets $MOUNT_OPTIONS to the options that every test needs.
mount_prepare() {
	local driver=emu,emu_strict

	[[ -r /dev/fuse && -w /dev/fuse ]] || skip "no FUSE: cannot open /dev/fuse"
	! on_gpu || driver=cuda
	MNT=$SCRATCH/mount
	MOUNT_LOG=$MNT.log
	MOUNT_OPTIONS=driver=$driver,chardev=none,socket=$MNT.socket
	export GPUMEM_ROOT=$MNT
	mkdir -p "$MNT"
}

mount_present() {
	grep -qF " $MNT " /proc/self/mounts
}

mount_exited() {
	! kill -0 "$MOUNT_PID" 2>/dev/null
}

mount_settled() {
	[[ -d $MNT/sys ]] || mount_exited
}

mount_fail() {
	sed 's/^/# daemon: /' "$MOUNT_LOG" >&2
	fail "$@"
}

# mount_start OPTIONS: mount at $MNT. The daemon is $MOUNT_PID, and its output goes to $MOUNT_LOG.
mount_start() {
	! on_gpu || [[ $1 != *emu_* ]] || skip "only for the emulator"
	mount_prepare
	"$GPUMEMFS" "$MNT" -f -o "$MOUNT_OPTIONS,$1" >"$MOUNT_LOG" 2>&1 &
	MOUNT_PID=$!
	eventually mount_settled || mount_fail "the daemon did not answer"
	mount_present || mount_fail "the daemon did not mount"
}

# Ends the daemon, and fails the case unless it ends cleanly. Each mount_start needs one.
mount_stop() {
	kill "$MOUNT_PID"
	wait "$MOUNT_PID" || mount_fail "the daemon's status was $?"
	! grep -qE 'Sanitizer|runtime error:|gpumem-emu:' "$MOUNT_LOG" || mount_fail "it complained"
	! mount_present || mount_fail "the mount is still there"
}

# mount_stat DEVICE KEY: a figure from sys/devN/stats.
mount_stat() {
	sed -n "s/^$2 //p" "$MNT/sys/dev$1/stats"
}
