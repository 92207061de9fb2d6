// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/records.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "fs/daemon/log.h"

#define KEPT_ROOM (64u << 10) /* of a batch, between commits */

/* The record follows, padded to 8 bytes. A @type of 0 drops the slot. */
struct write {
	gm_slot slot;
	uint32_t type;
	size_t size;
};

int gm_records_each(struct gm_journal *journal, enum gm_fs_record type,
		    int (*restore)(void *context, struct gm_record record), void *context)
{
	int err = 0;

	for (size_t i = 0; !err && i < gm_journal_count(journal, type); i++)
		err = restore(context, gm_journal_read(journal, type, i, NULL, 0));
	return err ? gm_fail(err, "cannot restore a record of type %d: %s", type, strerror(-err)) :
		     0;
}

void *gm_lasting_realloc(void *data, size_t size)
{
	data = realloc(data, size);
	if (data)
		return data;
	gm_log(LOG_ERR, "there is no memory to write the journal");
	abort();
}

static size_t span(size_t size)
{
	return sizeof(struct write) + roundup(size, 8);
}

static void *append(struct gm_batch *batch, struct write write)
{
	char *at;

	if (span(write.size) > batch->room - batch->size) {
		batch->room = 2 * batch->room + span(write.size);
		batch->writes = gm_lasting_realloc(batch->writes, batch->room);
	}
	at = batch->writes + batch->size;
	batch->size += span(write.size);
	return mempcpy(at, &write, sizeof(write));
}

int gm_batch_fit(struct gm_batch *batch, struct gm_place *place, size_t size)
{
	gm_slot slot;
	int err;

	if (!batch->journal || (place->slot && size <= place->room))
		return 0;
	err = gm_journal_reserve(batch->journal, size, &slot);
	if (err)
		return err;
	gm_batch_drop(batch, place->slot);
	*place = (struct gm_place){ slot, (uint32_t)size };
	return 0;
}

void *gm_batch_put(struct gm_batch *batch, gm_slot slot, enum gm_fs_record type, const void *data,
		   size_t size, size_t tail_size)
{
	if (!batch->journal)
		return NULL;
	return mempcpy(append(batch, (struct write){ slot, type, size + tail_size }), data, size);
}

void gm_batch_drop(struct gm_batch *batch, gm_slot slot)
{
	if (batch->journal && slot)
		append(batch, (struct write){ .slot = slot });
}

void gm_batch_commit(struct gm_batch *batch)
{
	struct write write;

	if (!batch->size)
		return;
	gm_journal_begin(batch->journal);
	for (size_t at = 0; at < batch->size; at += span(write.size)) {
		memcpy(&write, batch->writes + at, sizeof(write));
		if (write.type)
			gm_journal_put(batch->journal, write.slot, write.type,
				       batch->writes + at + sizeof(write), write.size, NULL, 0);
		else
			gm_journal_drop(batch->journal, write.slot);
	}
	gm_journal_commit(batch->journal);
	batch->size = 0;
	if (batch->room > KEPT_ROOM) {
		free(batch->writes);
		*batch = (struct gm_batch){ .journal = batch->journal };
	}
}
