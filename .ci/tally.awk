# SPDX-License-Identifier: Apache-2.0
# Sums up the result lines of Automake's test logs, over all runs. Variables: broken is how many
# stages failed; strict makes it a failure for a case to have run nowhere, unless it needs a GPU, or
# git history that a shallow clone lacks.

# What a case says comes before its result. The end of it is shown again if the case failed.
/^# / {
	said[++lines] = substr($0, 1, 300)
}

/^(PASS|XFAIL): / {
	passed++
	ran[$2]
	ran[$2 " " $4]
}

/^(FAIL|XPASS|ERROR): / {
	failed++
	ran[$2]
	ran[$2 " " $4]
	print
	for (i = lines > 20 ? lines - 19 : 1; i <= lines; i++)
		print said[i]
}

/^(PASS|XFAIL|FAIL|XPASS|ERROR|SKIP): / {
	lines = 0
}

/^SKIP: / {
	skipped++
	# A suite that is skipped as a whole has no case number.
	if (!/no GPU|no history/)
		idle[$3 ~ /^[0-9]+$/ ? $2 " " $4 : $2] = $0
	else
		ran[$2]
}

END {
	for (name in idle) {
		if (strict && !(name in ran)) {
			print "Ran nowhere: " idle[name]
			failed++
		}
	}
	if (!failed)
		failed = broken
	printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
	exit failed > 0
}
