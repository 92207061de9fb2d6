#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The usual file tools, in and out, with no warning.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/mount.sh"

# quietly COMMAND...: it succeeds and prints nothing.
quietly() {
	assert_status 0 "$@"
	assert_eq "" "$OUTPUT"
}

attribute() {
	getfattr --absolute-names --only-values -n "user.$2" "$1"
}

# Makes ./tree, which is larger than the device, and mounts.
prepare() {
	need getfattr setfattr
	mkdir -p tree/sub/empty
	head -c 5000001 /dev/urandom >tree/large
	head -c 3000000 /dev/urandom >tree/sub/read-only
	echo text >"tree/odd name"$'\n\xff'
	: >tree/nothing
	truncate -s 3M tree/sparse
	echo end >>tree/sparse
	ln tree/large tree/sub/link
	ln -s ../large tree/sub/symlink
	setfattr -n user.note -v kept tree/large 2>/dev/null || skip "no user attributes in $SCRATCH"
	chmod 444 tree/sub/read-only
	chmod 2750 tree/sub
	find tree -exec touch -hd @1000000000 {} +
	mount_start "${1:-size=8M}"
}

# A directory's link count differs between filesystems.
describe() {
	find "$1" -printf '%P %M %U %G %Ts %l' ! -type d -printf ' %n' -false -o -printf '\n' | sort
}

same_as_tree() {
	quietly diff -r tree "$1"
	assert_eq "$(describe tree)" "$(describe "$1")"
	assert_eq kept "$(attribute "$1/large" note)"
}

test_cp() {
	prepare
	quietly cp -a tree "$MNT/dev0/in"
	quietly cp -a --preserve=xattr "$MNT/dev0/in" "$MNT/dev0/within"
	quietly cp -a --preserve=xattr "$MNT/dev0/within" out
	quietly cp -a --preserve=xattr out "$MNT/dev0/back"
	same_as_tree out
	same_as_tree "$MNT/dev0/back"
	mount_stop
}

test_cp_keeps_pin_and_state() {
	prepare size=32M
	cp tree/large "$MNT/dev0/pinned"
	cp tree/large "$MNT/dev0/swapped"
	setfattr -n user.gpumem.pin -v 1 "$MNT/dev0/pinned"
	setfattr -n user.gpumem.state -v swapped "$MNT/dev0/swapped"
	mkdir "$MNT/dev0/copy"
	quietly cp --preserve=xattr "$MNT"/dev0/{pinned,swapped,copy}
	assert_eq 1 "$(attribute "$MNT/dev0/copy/pinned" gpumem.pin)"
	assert_eq swapped "$(attribute "$MNT/dev0/copy/swapped" gpumem.state)"
	[[ $(attribute "$MNT/dev0/pinned" gpumem.handle) != \
		"$(attribute "$MNT/dev0/copy/pinned" gpumem.handle)" ]]
	mount_stop
}

test_mv() {
	prepare split=8M:8M
	cp -a tree moving
	quietly mv moving "$MNT/dev0/in"
	quietly mv "$MNT/dev0/in" "$MNT/dev1/across"
	same_as_tree "$MNT/dev1/across"
	quietly mv "$MNT/dev1/across" out
	same_as_tree out
	assert_eq "" "$(find "$MNT"/dev[01] -mindepth 1)"
	mount_stop
}

test_rsync() {
	need rsync
	prepare size=16M
	quietly rsync -aHX tree/ "$MNT/dev0/in"
	setfattr -n user.gpumem.pin -v 1 "$MNT/dev0/in/large"
	quietly rsync -aHX tree/ "$MNT/dev0/in"
	assert_eq 1 "$(attribute "$MNT/dev0/in/large" gpumem.pin)"
	quietly rsync -aHX "$MNT/dev0/in/" out
	quietly rsync -aHX out/ "$MNT/dev0/back"
	same_as_tree out
	same_as_tree "$MNT/dev0/back"
	mount_stop
}

test_rsync_into_the_device_directory_itself() {
	need rsync
	prepare
	quietly rsync -aHX --delete tree/ "$MNT/dev0/"
	same_as_tree "$MNT/dev0"
	mount_stop
}

test_tar() {
	local tar=(tar --xattrs --sparse -p)

	prepare size=16M
	# Only root's tar can give attributes to a read-only file.
	chmod u+w tree/sub/read-only
	mkdir "$MNT"/dev0/{in,back} out
	quietly "${tar[@]}" -C tree -cf in.tar .
	quietly "${tar[@]}" -C "$MNT/dev0/in" -xf in.tar
	setfattr -n user.gpumem.pin -v 1 "$MNT/dev0/in/large"
	setfattr -n user.gpumem.state -v swapped "$MNT/dev0/in/sub/read-only"
	quietly "${tar[@]}" -C "$MNT/dev0/in" -cf out.tar .
	quietly "${tar[@]}" -C out -xf out.tar
	quietly "${tar[@]}" -C "$MNT/dev0/back" -xf out.tar
	same_as_tree out
	same_as_tree "$MNT/dev0/back"
	assert_eq 1 "$(attribute "$MNT/dev0/back/large" gpumem.pin)"
	mount_stop
}

test_git() {
	need git
	prepare size=16M
	export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
	git init -q -b main tree
	git -C tree -c core.compression=0 add .
	git -C tree -c user.name=test -c user.email=test@example.invalid commit -qm Start
	quietly git clone -q tree "$MNT/dev0/in"
	quietly git -C "$MNT/dev0/in" -c core.compression=0 gc -q
	quietly git -C "$MNT/dev0/in" fsck --strict
	quietly git -C "$MNT/dev0/in" status --short
	quietly git clone -q "$MNT/dev0/in" out
	quietly git -C out fsck --strict
	quietly diff -r -x .git -x empty tree out
	mount_stop
}

test_programs_run_from_the_mount() {
	mount_start size=8M
	cp "$BASH" "$MNT/dev0/bash"
	assert_status 7 "$MNT/dev0/bash" -c 'exit 7'
	mount_stop
}

test_walking_the_whole_mount_ends() {
	prepare
	cp -a tree "$MNT/dev0/in"
	assert_status 1 grep -r 'no such text' "$MNT"
	assert_eq "" "$OUTPUT"
	assert_status 0 ls -lR "$MNT"
	assert_status 0 getfattr -R -P -d --absolute-names "$MNT"
	assert_contains "$MNT" "$(df 2>/dev/null || true)"
	quietly rm -rf "$MNT"/dev0/*
	mount_stop
}

tap_main "$@"
