#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# Runs suites in a QEMU guest, for what the host's kernel may lack or have outgrown: CUSE, and
# mappings that go through the page cache. $GPUMEM_TEST_KERNEL is an unpacked kernel package.
set -eu -o pipefail

suites=(tests/ipc/chardev tests/ipc/ioctls tests/ipc/temporaries tests/ipc/attach tests/fs/mmap
	tests/ipc/coherence tests/ipc/killed tests/ipc/handover)
kernel=${GPUMEM_TEST_KERNEL-}

skip_all() {
	echo "1..0 # SKIP $*"
	exit 0
}

# add FILE PLACE: copies a program and the libraries that it needs.
add() {
	local library

	install -D "$1" "$root/$2"
	for library in $(ldd "$1" 2>/dev/null | grep -o '/[^ ]*'); do
		[[ -e $root/$library ]] || install -D "$library" "$root/$library"
	done
}

make_root() {
	local file

	mkdir -p "$root"/{dev,proc,sys,tmp}
	add "$(command -v busybox)" bin/busybox
	for file in fs/gpumemfs cuda/emu/.libs/libcuda.so.1 "${suites[@]}"; do
		add "${GPUMEM_TEST_BUILDDIR:-.}/$file" "build/$file"
	done
	for file in "$modules"/{fuse,cuse}.ko*; do
		case $file in
		*.ko) cp "$file" "$root" ;;
		*.xz) xz -dc "$file" >"$root/$(basename "$file" .xz)" ;;
		esac
	done

	cat >"$root/init" <<-END
		#!/bin/busybox sh
		/bin/busybox --install -s /bin
		mount -t devtmpfs dev /dev && mount -t proc proc /proc && mount -t sysfs sys /sys
		mount -t tmpfs tmp /tmp
		for module in /fuse.ko /cuse.ko; do [ ! -e \$module ] || insmod \$module; done
		export GPUMEM_TEST_DOOR=cuse GPUMEM_TEST_BUILDDIR=/build GPUMEM_TEST_TIME_SCALE=3
		echo "# Linux \$(uname -r)"
		for suite in ${suites[*]}; do
			echo "SUITE \${suite##*/}"
			/build/\$suite
			echo "STATUS \$?"
		done
		poweroff -f
	END
	chmod 755 "$root" "$root/init"
}

# Makes one TAP stream of the console. A suite that crashes, skips or never ends is a failure.
report() {
	tr -d '\r' | awk -v suites=${#suites[@]} '
		/^SUITE / { suite = $2; next }
		/^STATUS / { ended += $2 == 0; next }
		/^(TAP version|1\.\.|# Totals)/ { next }
		/^(not )?ok [0-9]+ / { sub(/[0-9]+ /, ++count " " suite "."); print; next }
		{ print /^#/ ? $0 : "# " $0 }
		END {
			print (ended == suites ? "ok" : "not ok"), ++count, "every_suite_passed"
			print "1.." count
			exit ended != suites
		}'
}

[[ -z ${GPUMEM_TEST_SANITIZER-} ]] || skip_all "the guest runs only the plain build"
[[ $(uname -m) == x86_64 ]] || skip_all "the guest is for x86-64"
for tool in qemu-system-x86_64 busybox cpio; do
	command -v $tool >/dev/null || skip_all "no $tool"
done
[[ -n $kernel ]] || skip_all "no guest kernel: GPUMEM_TEST_KERNEL is not set"
image=$(compgen -G "$kernel/boot/vmlinuz-*" | tail -n 1)
modules=$(find "$kernel" -path "*/${image##*/vmlinuz-}/kernel/fs/fuse" -print -quit)

scratch=$(mktemp -d -t gpumem-guest.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/root
umask 022
make_root
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$scratch/initramfs"

echo "TAP version 13"
timeout 400 qemu-system-x86_64 -accel tcg -m 1G -nodefaults -display none -serial stdio -no-reboot \
	-kernel "$image" -initrd "$scratch/initramfs" \
	-append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests" </dev/null 2>&1 | report
