#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# gpumem run, on a program that knows nothing of us.
# shellcheck disable=SC2016 # the program's own shell expands its commands

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/../fs/mount.sh"

GPUMEM=$BUILDDIR/tools/gpumem
PROGRAM=$BUILDDIR/tests/run/program
MIB=1048576
SIZES='sh=find $GPUMEM_ROOT/dev0 -path "*/program-$PPID/*" -printf "%s\n" | sort -n'
AWAIT_NONE='sh=while ls $GPUMEM_ROOT/dev0/program-$PPID | grep -q .; do sleep 0.01; done'

start() {
	[[ -z ${GPUMEM_TEST_SANITIZER-} ]] || skip "a sanitizer must be the first library loaded"
	mount_start "$1"
}

run() {
	"$GPUMEM" run "$@"
}

# prints WORDS ARGUMENT...: the run must succeed, and print those words.
prints() {
	assert_status 0 run "${@:2}"
	assert_eq "$1" "$(xargs <<<"$OUTPUT")"
}

# warns WORDS ARGUMENT...: the same for standard output alone. Standard error goes to ./warnings.
warns() {
	run "${@:2}" >output 2>warnings || fail "the run failed: $(cat warnings)"
	assert_eq "$1" "$(xargs <output)"
}

device_is_empty() {
	[[ -z $(ls -A "$MNT/dev0") && $(mount_stat 0 used_bytes) == 0 ]]
}

test_large_allocations_are_files_however_the_call_was_found() {
	start size=64M
	for how in link dlsym runtime; do
		prints "$((2 * MIB)) 5000000 $((2 * MIB))" -- "$PROGRAM" $how \
			alloc=1000 free alloc=$((2 * MIB)) alloc=5000000 describe "$SIZES" free "$SIZES"
		eventually device_is_empty
	done
	mount_stop
}

test_a_shell_reads_live_memory() {
	start size=64M
	run --min-size 1k "$PROGRAM" link alloc=1024 'sh=cp $GPUMEM_ROOT/dev0/program-$PPID/* copy'
	assert_eq "$(printf 'x%.0s' {1..1024})" "$(cat copy)"
	mount_stop
}

test_cold_files_make_room_and_pins_do_not() {
	start size=16M
	head -c 12M /dev/urandom >cold
	cp cold "$MNT/dev0/cold"
	prints "$((16 * MIB)) $((4 * MIB))" "$PROGRAM" runtime info alloc=$((12 * MIB)) info
	(($(mount_stat 0 swapped_bytes) >= 8 * MIB))
	cmp cold "$MNT/dev0/cold"

	eventually setfattr -n user.gpumem.pin -v 1 "$MNT/dev0/cold"
	warns "2 2 2 2 0" "$PROGRAM" runtime try=$((6 * MIB)) try=$((6 * MIB)) try=$((1024 * MIB)) \
		try=0xffffffffffffffff try=$((4 * MIB))
	assert_eq 1 "$(grep -c 'no room' warnings)"
	assert_eq 1 "$(grep -c '63 bits' warnings)"
	mount_stop
}

test_free_memory_is_within_the_users_limits() {
	((EUID == 0)) || skip "needs root"
	start size=64M,user_size=16M,user_hold=11M,allow_other
	chmod 755 "$SCRATCH"
	prints "$((10 * MIB)) $((4 * MIB))" "$PROGRAM" runtime user=65534 info alloc=$((6 * MIB)) info
	prints "$((16 * MIB)) $((4 * MIB))" --swappable "$PROGRAM" runtime user=65534 info \
		alloc=$((12 * MIB)) info
	echo user_size=8M >"$MNT/sys/options"
	prints "$((8 * MIB))" "$PROGRAM" runtime user=65534 info
	prints "$((64 * MIB))" "$PROGRAM" runtime info
	mount_stop
}

test_a_users_limit_is_out_of_memory() {
	((EUID == 0)) || skip "needs root"
	start size=64M,user_size=8M,allow_other
	chmod 755 "$SCRATCH"
	chmod 1777 "$MNT/dev0"
	warns "2 2 0 0" "$PROGRAM" runtime user=65534 alloc=$((6 * MIB)) try=$((4 * MIB)) \
		try=$((4 * MIB)) stream=0 fill async=0 try=$((8 * MIB))
	assert_contains "this user is at a limit: user_size=8 MiB" "$(cat warnings)"
	assert_eq 1 "$(wc -l <warnings)"
	mount_stop
}

# Work that came after the memory had gone would fail the wait.
test_a_free_in_stream_order_does_not_block() {
	start size=64M
	for how in link dlsym runtime per-thread; do
		prints "0 $((2 * MIB))" "$PROGRAM" $how alloc=$((2 * MIB)) stream=0 stall fill async=0 \
			"$SIZES" resume "$AWAIT_NONE" wait
		prints 0 "$PROGRAM" $how alloc=$((2 * MIB)) fill async-default "$AWAIT_NONE" wait
	done
	mount_stop
}

test_a_free_in_stream_order_leaves_other_pointers_to_the_driver() {
	start size=64M
	for how in link per-thread; do
		prints "0 1" "$PROGRAM" $how alloc=1000 async=0 alloc=$((2 * MIB)) async=256 free
	done
	mount_stop
}

test_memory_that_waits_to_be_freed_counts_as_room() {
	start size=16M
	prints "0 $((12 * MIB))" "$PROGRAM" link alloc=$((12 * MIB)) stream=0 fill async=0 \
		alloc=$((12 * MIB)) "$SIZES"
	mount_stop
}

test_a_free_on_a_stream_of_another_gpu() {
	start size=64M,emu_devices=2
	prints "0 $((2 * MIB))" "$PROGRAM" link alloc=$((2 * MIB)) peer stream=1 fill async=0 "$SIZES" wait
	mount_stop
}

# Only the legacy stream is out of use while a blocking stream captures.
test_a_free_in_stream_order_is_not_captured() {
	start size=64M
	prints "0 1 906 0 $((2 * MIB))" "$PROGRAM" runtime alloc=$((2 * MIB)) stream=0 capture \
		async=0 async-default end "$SIZES"
	prints "0 0 0" "$PROGRAM" per-thread alloc=$((2 * MIB)) stream=0 capture async-default \
		"$AWAIT_NONE" end
	mount_stop
}

test_a_free_during_a_capture_waits_for_its_end() {
	start size=64M
	for how in link dlsym runtime per-thread; do
		for begin in capture capture-to; do
			prints "0 $((2 * MIB)) 0" "$PROGRAM" $how alloc=$((2 * MIB)) stream=0 fill $begin \
				free refree "$SIZES" end "$SIZES" wait
		done
	done
	# A begin or an end that fails counts for nothing.
	run "$PROGRAM" link alloc=$((2 * MIB)) stream=0 end capture capture free "$SIZES" end "$SIZES" \
		>output 2>/dev/null
	assert_eq "401 0 401 $((2 * MIB)) 0" "$(xargs <output)"
	mount_stop
}

test_a_reset_frees_the_contexts_allocations() {
	start size=64M
	for how in link dlsym runtime; do
		prints "0 $((4 * MIB))" "$PROGRAM" $how alloc=$((2 * MIB)) alloc=$((3 * MIB)) fill async=0 \
			alloc=$((2 * MIB)) reset "$SIZES" alloc=$((4 * MIB)) describe "$SIZES"
	done
	mount_stop
}

test_threads() {
	start size=64M
	prints "" "$PROGRAM" dlsym threads "$SIZES"
	mount_stop
}

test_a_forked_worker_keeps_nothing_alive() {
	start size=64M
	worker=$(run "$PROGRAM" link alloc=$((2 * MIB)) fork)
	eventually device_is_empty
	kill "$worker"
	mount_stop
}

test_exec_starts_afresh() {
	start size=64M
	prints $((3 * MIB)) "$PROGRAM" link alloc=$((2 * MIB)) exec link alloc=$((3 * MIB)) \
		'sh=while [ $(ls $GPUMEM_ROOT/dev0 | wc -l) -gt 1 ]; do sleep 0.01; done' \
		'sh=stat -c %s $GPUMEM_ROOT/dev0/*/*'
	mount_stop
}

test_keep_leaves_what_was_not_freed() {
	start size=64M
	assert_status 137 run --keep "$PROGRAM" link alloc=$((2 * MIB)) free alloc=$((3 * MIB)) die
	eventually grep -qx 'pinned_bytes 0' "$MNT/sys/dev0/stats"
	head -c 3M /dev/zero | tr '\0' x | cmp - "$MNT"/dev0/program-*/*
	rm -r "$MNT"/dev0/program-*
	mount_stop
}

test_peer_access_covers_files() {
	start size=64M,emu_devices=2
	prints pp "$PROGRAM" link alloc=$((2 * MIB)) peer \
		'sh=head -qc1 $GPUMEM_ROOT/dev0/*/*'
	eventually device_is_empty
	GPUMEM_EMU_CONTROL=$SCRATCH/client.control warns p "$PROGRAM" link alloc=$((2 * MIB)) \
		peer-again 'sh=head -qc1 $GPUMEM_ROOT/dev0/*/*'
	assert_contains cuMemSetAccess "$(cat warnings)"
	mount_stop
}

test_a_gpu_that_is_not_served_falls_back_with_one_warning() {
	start size=64M,emu_devices=2,devices=1
	assert_status 0 run "$PROGRAM" link alloc=$((2 * MIB)) alloc=$((2 * MIB)) free "$SIZES"
	assert_contains "go to the driver instead" "$OUTPUT"
	assert_eq 1 "$(wc -l <<<"$OUTPUT")"
	mount_stop
}

test_expandable_segments_get_a_warning() {
	start size=64M
	assert_status 0 run "$PROGRAM" link create
	assert_contains "expandable segments" "$OUTPUT"
	PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True assert_status 0 run true
	assert_contains "expandable segments" "$OUTPUT"
	PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False assert_status 0 run true
	assert_eq "" "$OUTPUT"
	mount_stop
}

test_status_and_signals_pass_through() {
	start size=64M
	assert_status 7 run sh -c 'exit 7'
	assert_status 143 run sh -c 'kill $$'
	assert_status 127 run no-such-program
	assert_status 126 run "$SCRATCH"
	assert_status 2 run
	assert_status 2 run --min-size lots true
	mount_stop
}

test_with_no_daemon_the_program_is_not_started() {
	assert_status 1 run --root "$SCRATCH" touch started
	assert_contains gpumemfs "$OUTPUT"
	[[ ! -e started ]]
}

test_nvidias_python_bindings() {
	start size=64M
	"$PYTHON" -c 'import cuda.bindings.driver' 2>/dev/null || skip "no cuda-bindings module"
	run "$PYTHON" "$SRCDIR/tests/run/bindings.py"
	eventually device_is_empty
	mount_stop
}

test_numba() {
	start size=64M
	"$PYTHON" -c 'import numba_cuda' 2>/dev/null || skip "no numba-cuda module"
	run "$PYTHON" "$SRCDIR/tests/run/numba_arrays.py"
	eventually device_is_empty
	mount_stop
}

tap_main "$@"
