// SPDX-License-Identifier: Apache-2.0
#include "tests/crash.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "common/journal.h"

void real_commit(struct gm_journal *journal) __asm__("__real_gm_journal_commit");
void wrap_commit(struct gm_journal *journal) __asm__("__wrap_gm_journal_commit");

static struct gm_emu_control *control;

static void open_control(void)
{
	const char *path = getenv("GPUMEM_EMU_CONTROL");

	control = path ? gm_emu_control_open(path) : NULL;
}

static void pass_point(void)
{
	struct gm_emu_calls *points = &control->calls[GM_EMU_OWN];
	uint64_t number = ++points->count;

	if (number > points->fail_last || number < points->fail_first)
		return;
	control->injected++;
	raise(SIGKILL);
}

void wrap_commit(struct gm_journal *journal)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_control);
	if (journal && control)
		pass_point();
	real_commit(journal);
	if (journal && control)
		pass_point();
}
