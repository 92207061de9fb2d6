#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The bundle's runner, on steps that are made up.

# shellcheck source=tests/tap.sh
. "$(dirname "$0")/../tap.sh"

# step NAME COMMANDS
step() {
	echo "$2" >"tests/$1.sh"
	echo "tests/$1.sh" >>programs
}

bundle() {
	mkdir tests
	cp "$SRCDIR/tests/selftest/run" .
	cp "$SRCDIR/tests/run-test" tests
	cat >steps
	step good 'echo "ok 1 a"; echo "ok 2 b # SKIP for a reason"'
	step bad 'echo "not ok 1 wrong"; exit 1'
	step idle 'echo "1..0 # SKIP no module"; exit 4'
	step crash 'echo "ok 1 a"; exit 3'
	step slow 'echo "ok 1 a"; exec sleep 100'
	step miss 'echo "speed 1 MISSED"; exit 1'
	# Each of these two ends only once the other has begun.
	step left 'touch left; until [ -e right ]; do sleep 0.01; done; echo ok 1'
	step right 'touch right; until [ -e left ]; do sleep 0.01; done; echo ok 1'
	export LOGS=out GPUMEM_TEST_DRIVER=emu GPUMEM_TEST_TIME_SCALE=1
}

test_quick_leaves_a_report_and_an_archive() {
	bundle <<-END
		first suite+ 30 tests/{good,left,right}.sh
		first suite 30 tests/bad.sh
		second report+ 30 tests/miss.sh
		unused - 0 tests/*
	END
	assert_status 0 ./run --quick
	assert_eq "$OUTPUT" "$(<out/report.txt)"
	assert_contains "Skipped 1: for a reason" "$OUTPUT"
	assert_contains $'missed a target: 1\n4 passed, 0 failed, 1 skipped' "$OUTPUT"
	assert_eq "logs.tar.gz report.txt" "$(cd out && echo *)"
	assert_eq "speed 1 MISSED" "$(tar -xOf out/logs.tar.gz logs/tests-miss.sh.log)"
}

test_the_report_names_the_frameworks_versions() {
	command -v "$PYTHON" >/dev/null || skip "no $PYTHON"
	bundle <<<"first suite 30 tests/good.sh"
	mkdir cupy_test-1.2.dist-info
	printf 'Name: cupy-test\nVersion: 1.2\n' >cupy_test-1.2.dist-info/METADATA
	PYTHONPATH=$PWD assert_status 0 ./run
	assert_contains ", cupy-test 1.2" "$OUTPUT"
}

test_failures_crashes_and_timeouts_fail_the_run() {
	bundle <<-END
		first suite 30 tests/{bad,crash}.sh
		second suite 1 tests/slow.sh
		third suite 30 tests/good.sh
	END
	assert_status 1 ./run
	assert_contains "not ok 1 wrong" "$OUTPUT"
	assert_contains "TIMED OUT" "$OUTPUT"
	assert_contains "3 passed, 3 failed, 1 skipped" "$OUTPUT"
	assert_status 0 ./run third
	assert_status 1 ./run 'tests/b*'
	assert_status 2 ./run third fourth
	assert_contains "fourth" "$OUTPUT"
}

test_an_interrupted_run_ends_its_steps_and_keeps_their_logs() {
	local runner

	bundle <<<"first suite 100 tests/long.sh"
	step long 'echo "ok 1 so far"; mkfifo alive; exec sleep 100 >alive'
	setsid ./run >/dev/null &
	runner=$!
	until [[ -p alive ]]; do sleep 0.01; done
	exec 3<alive
	kill -- -$runner
	wait $runner || true
	assert_status 0 timeout 10 cat <&3
	assert_eq "ok 1 so far" "$(tar -xOf out/logs.tar.gz logs/tests-long.sh.log)"
}

test_a_gpu_without_fuse_fails_but_runs_the_rest() {
	local hidden=(unshare -rm sh -c 'mount --bind -o ro steps /dev/fuse 2>&-; ./run --quick')

	unshare -rm true 2>/dev/null || skip "no user namespaces"
	bundle <<<"first suite+ 30 tests/good.sh"
	assert_status 0 "${hidden[@]}"
	GPUMEM_TEST_DRIVER=cuda assert_status 1 "${hidden[@]}"
	assert_contains "no usable /dev/fuse" "$OUTPUT"
	assert_contains "1 passed, 1 failed" "$OUTPUT"
}

test_a_quick_step_that_only_skips_fails_on_a_gpu() {
	[[ -w /dev/fuse ]] || skip "no FUSE: cannot open /dev/fuse"
	bundle <<<"first suite+ 30 tests/idle.sh"
	assert_status 0 ./run --quick
	GPUMEM_TEST_DRIVER=cuda assert_status 1 ./run --quick
	assert_contains "PROVED NOTHING" "$OUTPUT"
}

test_no_part_may_take_eight_minutes() {
	assert_eq "" "$(awk '/^[a-z]/ && (sum[$1] += $3 + 5) >= 480' "$SRCDIR/tests/selftest/steps")"
}

tap_main "$@"
