#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# gpumem load.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/../fs/mount.sh"

load() {
	"$BUILDDIR/tools/gpumem" load "$@"
}

# fill FILE SIZE FIRST: no two chunks of it are alike.
fill() {
	seq -f '%0500.0f' "$3" $(($3 + $2 / 500)) >"$1"
	truncate -s "$2" "$1"
}

attribute() {
	getfattr --absolute-names --only-values -n "user.gpumem.$1" "$2"
}

# names FOLDER: all that is under it, on one line.
names() {
	find "$1" -mindepth 1 -printf '%P\n' | LC_ALL=C sort | paste -sd ' '
}

holds_only() {
	[[ $(names "$DEV" 2>/dev/null) == "$1" ]]
}

start() {
	need getfattr
	mount_start "${1:-size=64M}"
	DEV=$MNT/dev0
	mkdir -p model/sub
	fill model/a 9000001 1
	fill model/sub/b 1500000 2
	: >model/empty
}

test_copies_a_folder_and_skips_it_the_second_time() {
	start
	chmod 640 model/a
	assert_contains "$DEV/model: 3 loaded" "$(load model/ "$DEV/")"
	diff -r model "$DEV/model"
	assert_eq "$(stat -c '%a %y' model/a)" "$(stat -c '%a %y' "$DEV/model/a")"
	eventually holds_only "model model/a model/empty model/sub model/sub/b"
	before=$(stat -c %i "$DEV/model")
	assert_eq "$DEV/model: 0 loaded, 3 unchanged" "$(load model "$DEV")"
	assert_eq "$before" "$(stat -c %i "$DEV/model")"
	assert_contains "3 loaded" "$(load --force -j 1 model "$DEV")"
	diff -r model "$DEV/model"
	mount_stop
}

test_threads_share_a_large_file() {
	start size=80M
	fill big 67108865 1
	load -q big "$DEV"
	cmp big "$DEV/big"
	mount_stop
}

test_threads_share_small_files_and_only_one_reports_a_failure() {
	start size=16M,swap=0
	mkdir -p many/{a,ab,ab/c}
	for i in {1..30}; do
		for folder in many many/{a,ab,ab/c}; do
			fill "$folder/$i" $((i * 1000)) "$i"
		done
	done
	chmod 400 many/a/1
	chmod 755 many/a/2
	load -q many "$DEV"
	diff -r many "$DEV/many"
	assert_eq "400 755" "$(stat -c %a "$DEV"/many/a/{1,2} | paste -sd ' ')"
	truncate -s 1M many/ab/{,c/}{1..30}
	assert_status 1 load many "$DEV"
	assert_contains "cannot store it: No space" "$OUTPUT"
	assert_eq 1 "$(wc -l <<<"$OUTPUT")"
	mount_stop
}

test_an_update_swaps_the_folder_and_keeps_what_is_not_ours() {
	start
	load -q --pin model "$DEV"
	echo mine >"$DEV/model/notes"
	generation=$(attribute generation "$DEV/model/a")
	rm -r model/sub
	echo new >model/empty
	assert_contains "1 unchanged" "$(load model "$DEV")"
	assert_eq "a empty notes" "$(names "$DEV/model")"
	assert_eq "$generation 1" "$(attribute generation "$DEV/model/a") $(attribute pin "$DEV/model/a")"
	load -q --delete model "$DEV"
	diff -r model "$DEV/model"
	assert_eq 2 "$(mount_stat 0 files)"
	mount_stop
}

test_an_update_keeps_what_another_load_or_a_copy_put_there() {
	start
	mkdir adapter
	echo weights >adapter/c
	load -q model "$DEV"
	load -q adapter "$DEV/model"
	cp -a "$DEV/model/sub/b" "$DEV/model/backup"
	mv "$DEV/model/empty" "$DEV/model/moved"
	rm model/sub/b model/empty
	load -q model "$DEV"
	assert_eq "a adapter adapter/c backup moved sub" "$(names "$DEV/model")"
	mount_stop
}

test_an_update_keeps_the_owners_of_folders() {
	((EUID == 0)) || skip "giving a folder away takes root"
	start
	load -q model "$DEV"
	mkdir -m 700 "$DEV/model/notes"
	chown 1234:5678 "$DEV"/model{,/sub,/notes}
	fill model/a 1000 3
	load -q model "$DEV"
	for folder in "$DEV"/model{,/sub,/notes}; do
		assert_eq 1234:5678 "$(stat -c %u:%g "$folder")"
	done
	assert_eq 700 "$(stat -c %a "$DEV/model/notes")"
	mount_stop
}

test_an_update_keeps_the_attributes_of_folders() {
	start
	mkdir adapter
	echo weights >adapter/c
	load -q model "$DEV"
	load -q adapter "$DEV/model/adapter"
	setfattr -n user.note -v mine "$DEV/model"
	fill model/a 1000 3
	load -q model "$DEV"
	load -q adapter "$DEV/model/adapter"
	assert_eq c "$(names "$DEV/model/adapter")"
	assert_eq mine "$(getfattr --absolute-names --only-values -n user.note "$DEV/model")"
	mount_stop
}

test_a_change_on_either_side_is_noticed() {
	start
	echo one >one
	echo two >two
	touch -r one two
	load -q one "$DEV/f"
	load -q two "$DEV/f"
	assert_eq two "$(<"$DEV/f")"
	echo six >"$DEV/f"
	load -q two "$DEV/f"
	assert_eq two "$(<"$DEV/f")"
	mount_stop
}

test_names_follow_cp_but_never_nest_a_reload() {
	start
	load -q model "$DEV/m"
	load -q model "$DEV/m"
	diff -r model "$DEV/m"
	load -q -T model/sub "$DEV/m"
	assert_eq b "$(names "$DEV/m")"
	(cd model/sub && load -q . "$DEV")
	cmp model/sub/b "$DEV/sub/b"
	mount_stop
}

test_follows_a_hugging_face_cache() {
	start
	mkdir -p models--org--tiny/{blobs,refs,snapshots/{0a1b,ffff}}
	mv model/a models--org--tiny/blobs/9f
	ln -s ../../blobs/9f models--org--tiny/snapshots/0a1b/model.safetensors
	mkdir models--org--tiny/snapshots/0a1b/.git
	printf 0a1b >models--org--tiny/refs/main
	load -q models--org--tiny "$DEV"
	assert_eq model.safetensors "$(names "$DEV/tiny")"
	[[ ! -L $DEV/tiny/model.safetensors ]]
	cmp models--org--tiny/blobs/9f "$DEV/tiny/model.safetensors"
	rm models--org--tiny/blobs/9f
	assert_status 1 load models--org--tiny "$DEV"
	assert_contains "model.safetensors: is a link to nothing" "$OUTPUT"
	mount_stop
}

test_pin_and_share_come_from_options_or_from_the_folder() {
	start
	load -q model "$DEV"
	load -q --pin --share model "$DEV"
	load -q --pin --share model "$DEV/fresh"
	mkdir "$DEV/defaults"
	setfattr -n user.gpumem.pin -v 1 "$DEV/defaults"
	setfattr -n user.gpumem.share -v readers "$DEV/defaults"
	load -q model "$DEV/defaults"
	for file in "$DEV"/{model,fresh,defaults/model}/{a,sub/b}; do
		assert_eq "1 readers" "$(attribute pin "$file") $(attribute share "$file")"
	done
	mount_stop
}

test_a_folder_larger_than_the_device_swaps_unless_it_is_pinned() {
	start size=16M
	fill model/c 9000000 3
	assert_status 1 load --pin model "$DEV"
	assert_contains "model/c: " "$OUTPUT"
	eventually holds_only ""
	load -q model "$DEV"
	diff -r model "$DEV/model"
	mount_stop
}

test_no_room_leaves_the_old_version() {
	start size=20M,swap=0
	load -q model "$DEV"
	cp -r model old
	fill model/a 12000000 4
	assert_status 1 load model "$DEV"
	diff -r old "$DEV/model"
	eventually holds_only "model model/a model/empty model/sub model/sub/b"
	mount_stop
}

is_uploading() {
	grep -q '"holders": *\[[0-9]' "$MNT/sys/dev0/allocations"
}

test_a_signal_leaves_nothing() {
	! on_gpu || skip "only for the emulator"
	mount_start size=256M
	DEV=$MNT/dev0
	mkdir model
	echo small >model/a
	truncate -s 200M model/b
	for signal in INT KILL; do
		# The shell would have a background job ignore SIGINT.
		GPUMEM_EMU_BANDWIDTH=20000000 env --default-signal=INT \
			"$BUILDDIR/tools/gpumem" load -j 1 model "$DEV" &
		eventually is_uploading
		[[ ! -e $DEV/model ]]
		kill -s $signal $!
		status=0
		wait $! 2>/dev/null || status=$?
		assert_eq $signal "$(kill -l "$status")"
		eventually holds_only ""
	done
	assert_eq 0 "$(mount_stat 0 used_bytes)"
	mount_stop
}

# A load that starts the driver fails, because the emulator refuses this setting.
load_without_driver() {
	GPUMEM_EMU_STRICT=invalid load -q "$@"
}

test_a_slow_context_is_made_only_for_a_source_that_repays_it() {
	! on_gpu || skip "only for the emulator"
	echo 'context_us 50000' >costs
	GPUMEM_EMU_SLOWDOWN=1 start "size=3G,emu_costs=$PWD/costs"
	fill model/big 67108865 3
	load_without_driver --pin model "$DEV"
	diff -r model "$DEV/model"
	assert_eq 1 "$(attribute pin "$DEV/model/a")"
	us=$(awk '$1 == "context_us" { print $2 }' "$MNT/sys/dev0/info")
	((us >= 50000))
	truncate -s $((us * 6000)) model/b
	assert_contains GPUMEM_EMU_STRICT "$(load_without_driver --force model "$DEV" 2>&1 || true)"
	mount_stop
}

is_swapping_in() {
	(($(mount_stat 0 swap_in_bytes) > 0)) || [[ $(attribute pins "$DEV/model/a") != 0 ]]
}

test_a_file_that_is_made_while_an_update_pins_is_kept() {
	! on_gpu || skip "only for the emulator"
	GPUMEM_EMU_BANDWIDTH=8000000 start
	load -q model "$DEV"
	setfattr -n user.gpumem.state -v swapped "$DEV/model/a"
	echo more >model/c
	load -q --pin model "$DEV" &
	eventually is_swapping_in
	: >"$DEV/model/mine"
	wait $!
	assert_eq "a c empty mine sub sub/b" "$(names "$DEV/model")"
	mount_stop
}

test_progress_shows_only_on_a_terminal() {
	need script
	! on_gpu || skip "only for the emulator"
	start
	fill big 16000000 1
	export GPUMEM_EMU_BANDWIDTH=20000000
	assert_contains "%" "$(script -qec "'$BUILDDIR/tools/gpumem' load -j 1 big '$DEV/a'" /dev/null)"
	assert_eq "" "$(load -j 1 big "$DEV/b" 2>&1 >/dev/null)"
	mount_stop
}

test_one_bad_source_does_not_stop_the_others() {
	start
	mkdir lfs loop pipe twin
	echo "version https://git-lfs.github.com/spec/v1" >lfs/model.safetensors
	ln -s . loop/again
	mkfifo pipe/fifo
	echo other >twin/empty
	assert_status 1 load $'no\e[2J\nsuch' lfs loop pipe model/empty twin/empty "$DEV"
	for words in "No such file" "git lfs pull" "contains it" "not a regular" "same name"; do
		assert_contains "$words" "$OUTPUT"
	done
	[[ $OUTPUT != *$'\e'* ]]
	assert_eq 6 "$(wc -l <<<"$OUTPUT")"
	eventually holds_only empty
	mount_stop
}

test_a_device_can_be_named_alone() {
	start
	GPUMEM_ROOT=$MNT load model dev0
	GPUMEM_ROOT=$MNT load model/a dev0/b
	diff -r model "$DEV/model"
	cmp model/a "$DEV/b"
	GPUMEM_ROOT=$MNT assert_status 1 load model dev0/absent/model
	assert_contains "make the folder first" "$OUTPUT"
	mount_stop
}

test_bad_destinations_and_usage() {
	start
	echo kept >"$DEV/model"
	assert_status 1 load model "$DEV"
	assert_contains "cannot replace each other" "$OUTPUT"
	assert_status 1 load "$DEV/model" "$DEV"
	assert_contains "its own source" "$OUTPUT"
	assert_status 1 load model "$SCRATCH/plain"
	assert_contains "gpumemfs" "$OUTPUT"
	for dest in "$MNT" "$MNT/sys" "$DEV/absent/" "$DEV/absent/name"; do
		assert_status 1 load model/a "$dest"
	done
	for dest in "$DEV" "$DEV/."; do
		assert_status 1 load -T --delete model "$dest"
		assert_contains "device's own folder" "$OUTPUT"
	done
	assert_status 2 load model
	assert_status 2 load -j 0 model "$DEV"
	assert_status 2 load -T model model "$DEV"
	assert_status 0 load --help
	eventually holds_only model
	assert_eq kept "$(<"$DEV/model")"
	mount_stop
}

test_a_colon_in_a_name_does_not_garble_an_error() {
	start
	truncate -s 65M 'model/big: one'
	assert_status 1 load model "$DEV"
	assert_contains "model/big: one: larger than" "$OUTPUT"
	mount_stop
}

tap_main "$@"
