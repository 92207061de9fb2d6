// SPDX-License-Identifier: Apache-2.0
/*
 * The file is a header, the slots one after another, and an undo log. Before a slot is overwritten
 * it is copied to the log, and one store that empties the log commits. A killed process's stores
 * all reach memory, so only the compiler has to be kept from reordering them.
 *
 * A slot keeps its size for good. Free ones are listed by size, through their first four bytes.
 * Those lists are no part of the format: gm_journal_start() makes them anew.
 */
#include "common/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/lock.h"

#define MAGIC "gpumemfs journal"
#define HEADER_SIZE 4096
#define UNIT 16 /* a slot's number is its offset in these */
#define LIMIT_MOST ((uint64_t)8 << 30) /* so that a slot's number has at most 30 bits */
#define FINE_MOST \
	512u /* slots up to this size come in every multiple of UNIT, then in powers of 2 */
#define CLASSES (FINE_MOST / UNIT + 12)
#define UNDO_KEPT (4u << 20) /* of the log, in memory between transactions */

struct header {
	char magic[16];
	uint32_t version, reserved;
	uint64_t limit; /* the offset at which slots must end, and the log begins */
	uint64_t end; /* of the last slot */
	uint64_t undo_size;
};

struct slot {
	uint32_t room; /* with these 16 bytes */
	uint32_t type; /* 0 if empty */
	uint32_t size, check;
	char data[];
};

/* An entry of the log is the slot's old bytes, rounded up to UNIT, and then this. */
struct undo {
	uint64_t slot, size;
};

struct gm_journal {
	struct header *header;
	struct header *shared, *draft; /* @header is one of them; @draft may be NULL */
	size_t mapped;
	struct gm_mutex lock;
	bool started;
	gm_slot free[CLASSES];
	struct {
		gm_slot *slots; /* in rising order */
		size_t count, room;
	} found[GM_RECORD_TYPES]; /* until it is started */
};

/* The log has room for every slot once, with its struct undo, and for a few of them again. */
static uint64_t file_size(uint64_t limit)
{
	return limit + 2 * limit + UNDO_KEPT;
}

static struct slot *slot_at(const struct gm_journal *journal, uint64_t slot)
{
	return (struct slot *)((char *)journal->header + slot * UNIT);
}

static char *undo_log(const struct gm_journal *journal)
{
	return (char *)journal->header + journal->header->limit;
}

/* Make one store, after all that precede it and before all that follow. */
static void publish(uint64_t *field, uint64_t value)
{
	atomic_signal_fence(memory_order_seq_cst);
	__atomic_store_n(field, value, __ATOMIC_RELAXED);
	atomic_signal_fence(memory_order_seq_cst);
}

static uint32_t class_room(unsigned int class)
{
	return class <= FINE_MOST / UNIT ? class * UNIT : FINE_MOST << (class - FINE_MOST / UNIT);
}

/* The smallest class that has @room, or CLASSES. */
static unsigned int class_of(size_t room)
{
	unsigned int class = (unsigned int)howmany(MIN(room, FINE_MOST), UNIT);

	while (class < CLASSES && class_room(class) < room)
		class += 1;
	return class;
}

static uint64_t mix(uint64_t sum, uint64_t word)
{
	sum = (sum ^ word) * 0x9e3779b97f4a7c15;
	return sum ^ sum >> 32;
}

static uint32_t checksum(gm_slot number, const struct slot *slot)
{
	uint64_t sum = mix(mix(number, slot->room), (uint64_t)slot->type << 32 | slot->size);

	for (size_t at = 0; at < slot->size; at += 8) {
		uint64_t word;

		memcpy(&word, slot->data + at, 8);
		sum = mix(sum, word);
	}
	return (uint32_t)sum;
}

int gm_journal_create(uint64_t limit)
{
	struct header header = { .version = GM_JOURNAL_VERSION, .end = HEADER_SIZE };
	int fd, err;

	if (limit > LIMIT_MOST)
		return -EINVAL;
	memcpy(header.magic, MAGIC, sizeof(header.magic));
	header.limit = roundup(HEADER_SIZE + limit, 65536);
	fd = memfd_create("gpumemfs-journal", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return -errno;
	if (!fchmod(fd, 0600) && !ftruncate(fd, (off_t)file_size(header.limit)) &&
	    pwrite(fd, &header, sizeof(header), 0) > 0 &&
	    !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
		return fd;
	err = -errno;
	close(fd);
	return err;
}

static int refuse(const char **why, int err, const char *text)
{
	*why = text;
	return err;
}

static int check_header(int fd, struct header *header, const char **why)
{
	struct stat status;

	if (fstat(fd, &status) || pread(fd, header, sizeof(*header), 0) != sizeof(*header) ||
	    memcmp(header->magic, MAGIC, sizeof(header->magic)) != 0 || !header->version)
		return refuse(why, -EUCLEAN, "it is not a journal");
	if (header->version > GM_JOURNAL_VERSION)
		return refuse(why, -EPROTONOSUPPORT, "a later release wrote it");
	if (header->limit > LIMIT_MOST + 65536 || header->limit % 65536 ||
	    file_size(header->limit) > (uint64_t)status.st_size || header->end < HEADER_SIZE ||
	    header->end > header->limit || header->end % UNIT || header->undo_size % UNIT ||
	    header->undo_size > file_size(header->limit) - header->limit)
		return refuse(why, -EUCLEAN, "its header is damaged");
	return 0;
}

/* The latest entry first. Being killed here is harmless too. */
static int roll_back(struct gm_journal *journal, const char **why)
{
	struct header *header = journal->header;

	while (header->undo_size) {
		uint64_t at = header->undo_size - sizeof(struct undo);
		struct undo undo = *(struct undo *)(undo_log(journal) + at);

		if (undo.size > at || undo.size % UNIT || undo.slot < HEADER_SIZE / UNIT ||
		    undo.slot > header->end / UNIT || undo.size > header->end - undo.slot * UNIT)
			return refuse(why, -EUCLEAN, "its undo log is damaged");
		at -= undo.size;
		memcpy(slot_at(journal, undo.slot), undo_log(journal) + at, undo.size);
		publish(&header->undo_size, at);
	}
	return 0;
}

static int note_found(struct gm_journal *journal, unsigned int type, gm_slot slot)
{
	typeof(journal->found[0]) *found = &journal->found[type];

	if (found->count == found->room) {
		gm_slot *slots = reallocarray(found->slots, 2 * found->room + 64, sizeof(*slots));

		if (!slots)
			return -ENOMEM;
		found->slots = slots;
		found->room = 2 * found->room + 64;
	}
	found->slots[found->count++] = slot;
	return 0;
}

static int scan(struct gm_journal *journal, const char **why)
{
	uint64_t end = journal->header->end;

	for (uint64_t at = HEADER_SIZE; at < end;) {
		gm_slot number = (gm_slot)(at / UNIT);
		const struct slot *slot = slot_at(journal, number);
		unsigned int class = class_of(slot->room);

		if (slot->room <= sizeof(*slot) || slot->room > end - at || class == CLASSES ||
		    class_room(class) != slot->room || slot->type >= GM_RECORD_TYPES ||
		    slot->size > slot->room - sizeof(*slot) || (!slot->type && slot->size))
			return refuse(why, -EUCLEAN, "a slot is damaged");
		if (slot->check != checksum(number, slot))
			return refuse(why, -EUCLEAN, "a record has the wrong checksum");
		if (note_found(journal, slot->type, number))
			return refuse(why, -ENOMEM, "there is no memory to read it");
		at += slot->room;
	}
	return 0;
}

static struct header *map(const struct gm_journal *journal, int fd, int flags)
{
	void *base =
		mmap(NULL, journal->mapped, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, fd, 0);

	if (base == MAP_FAILED)
		return NULL;
	/* A core dump would fault in every page. */
	madvise(base, journal->mapped, MADV_DONTDUMP);
	return base;
}

int gm_journal_open(int fd, struct gm_journal **result, const char **why)
{
	struct gm_journal *journal;
	struct header header;
	int err = check_header(fd, &header, why);

	if (err)
		return err;
	journal = calloc(1, sizeof(*journal));
	if (!journal)
		return refuse(why, -ENOMEM, "there is no memory to read it");
	gm_mutex_init(&journal->lock, GM_RANK_JOURNAL);
	journal->mapped = file_size(header.limit);
	journal->header = journal->shared = map(journal, fd, MAP_SHARED);
	/* The writer may only be stopped, so for now its transaction is undone in a private copy.
	 */
	if (journal->header && header.undo_size)
		journal->header = journal->draft = map(journal, fd, MAP_PRIVATE);
	if (journal->header)
		err = roll_back(journal, why) ?: scan(journal, why);
	else
		err = refuse(why, -ENOMEM, "it cannot be mapped");
	if (err)
		gm_journal_close(journal);
	else
		*result = journal;
	return err;
}

static void list_free(struct gm_journal *journal, gm_slot number)
{
	struct slot *slot = slot_at(journal, number);
	gm_slot *list = &journal->free[class_of(slot->room)];

	memcpy(slot->data, list, sizeof(*list));
	*list = number;
}

static void forget_found(struct gm_journal *journal)
{
	for (unsigned int type = 0; type < GM_RECORD_TYPES; type++)
		free(journal->found[type].slots);
	memset(journal->found, 0, sizeof(journal->found));
}

void gm_journal_start(struct gm_journal *journal)
{
	if (!journal || journal->started)
		return;
	journal->header = journal->shared;
	roll_back(journal, &(const char *){ NULL });
	journal->header->version = GM_JOURNAL_VERSION;
	for (size_t i = journal->found[0].count; i--;)
		list_free(journal, journal->found[0].slots[i]);
	forget_found(journal);
	journal->started = true;
}

void gm_journal_close(struct gm_journal *journal)
{
	if (!journal)
		return;
	forget_found(journal);
	if (journal->shared)
		munmap(journal->shared, journal->mapped);
	if (journal->draft)
		munmap(journal->draft, journal->mapped);
	free(journal);
}

uint64_t gm_journal_bytes(struct gm_journal *journal)
{
	return journal ? __atomic_load_n(&journal->header->end, __ATOMIC_RELAXED) : 0;
}

size_t gm_journal_count(const struct gm_journal *journal, unsigned int type)
{
	return journal ? journal->found[type].count : 0;
}

static int compare_slots(const void *a, const void *b)
{
	gm_slot left = *(const gm_slot *)a, right = *(const gm_slot *)b;

	return (left > right) - (left < right);
}

ssize_t gm_journal_find(const struct gm_journal *journal, unsigned int type, gm_slot slot)
{
	const gm_slot *slots = journal->found[type].slots, *match = NULL;

	if (slots)
		match = bsearch(&slot, slots, journal->found[type].count, sizeof(slot),
				compare_slots);
	return match ? match - slots : -1;
}

struct gm_record gm_journal_read(const struct gm_journal *journal, unsigned int type, size_t index,
				 void *copy, size_t size)
{
	gm_slot number = journal->found[type].slots[index];
	const struct slot *slot = slot_at(journal, number);

	if (size) {
		memset(copy, 0, size);
		memcpy(copy, slot->data, MIN(size, slot->size));
	}
	return (struct gm_record){ number, slot->size, slot->data };
}

bool gm_journal_holds(const struct gm_journal *journal, gm_slot number, unsigned int type,
		      const void *data, size_t size)
{
	const struct slot *slot = slot_at(journal, number);

	return number && slot->type == type && slot->size == size &&
	       !memcmp(slot->data, data, size);
}

static void make_empty(gm_slot number, struct slot *slot)
{
	slot->type = slot->size = 0;
	slot->check = checksum(number, slot);
}

static gm_slot take_free(struct gm_journal *journal, unsigned int class)
{
	gm_slot number = journal->free[class];

	if (number)
		memcpy(&journal->free[class], slot_at(journal, number)->data, sizeof(number));
	return number;
}

static gm_slot take_new(struct gm_journal *journal, unsigned int class)
{
	struct header *header = journal->header;
	gm_slot number = (gm_slot)(header->end / UNIT);
	struct slot *slot = slot_at(journal, number);

	if (class_room(class) > header->limit - header->end)
		return 0;
	slot->room = class_room(class);
	make_empty(number, slot);
	publish(&header->end, header->end + slot->room);
	return number;
}

int gm_journal_fit(struct gm_journal *journal, size_t size, gm_slot *slot)
{
	unsigned int class;
	gm_slot number;

	if (!journal || (*slot && size <= slot_at(journal, *slot)->room - sizeof(struct slot)))
		return 0;
	if (size > GM_RECORD_MAX)
		return -E2BIG;
	class = class_of(sizeof(struct slot) + MAX(size, 1));
	number = take_free(journal, class) ?: take_new(journal, class);
	while (!number && ++class < CLASSES)
		number = take_free(journal, class);
	if (!number)
		return -ENOSPC;
	gm_journal_drop(journal, *slot);
	*slot = number;
	return 0;
}

int gm_journal_reserve(struct gm_journal *journal, size_t size, gm_slot *slot)
{
	int err;

	*slot = 0;
	if (!journal)
		return 0;
	gm_journal_begin(journal);
	err = gm_journal_fit(journal, size, slot);
	gm_mutex_unlock(&journal->lock);
	return err;
}

void gm_journal_begin(struct gm_journal *journal)
{
	if (!journal)
		return;
	gm_assert(journal->started);
	gm_mutex_lock(&journal->lock);
}

static struct slot *save(struct gm_journal *journal, gm_slot number)
{
	struct header *header = journal->header;
	struct slot *slot = slot_at(journal, number);
	struct undo undo = { number, sizeof(*slot) + roundup(slot->size, UNIT) };
	uint64_t size = header->undo_size + undo.size + sizeof(undo);

	gm_assert_held(&journal->lock);
	gm_assert(number && size <= journal->mapped - header->limit);
	memcpy(mempcpy(undo_log(journal) + header->undo_size, slot, undo.size), &undo,
	       sizeof(undo));
	publish(&header->undo_size, size);
	return slot;
}

void gm_journal_put(struct gm_journal *journal, gm_slot number, unsigned int type, const void *data,
		    size_t size, const void *tail, size_t tail_size)
{
	struct slot *slot;

	if (!journal)
		return;
	slot = save(journal, number);
	gm_assert(type && type < GM_RECORD_TYPES && size + tail_size <= slot->room - sizeof(*slot));
	slot->type = type;
	slot->size = (uint32_t)(size + tail_size);
	memcpy(slot->data, data, size);
	if (tail_size)
		memcpy(slot->data + size, tail, tail_size);
	memset(slot->data + slot->size, 0, -slot->size % 8);
	slot->check = checksum(number, slot);
}

void gm_journal_drop(struct gm_journal *journal, gm_slot number)
{
	if (!journal || !number)
		return;
	make_empty(number, save(journal, number));
	list_free(journal, number);
}

void gm_journal_commit(struct gm_journal *journal)
{
	uint64_t size;

	if (!journal)
		return;
	size = journal->header->undo_size;
	publish(&journal->header->undo_size, 0);
	if (size > UNDO_KEPT)
		madvise(undo_log(journal) + UNDO_KEPT, size - UNDO_KEPT, MADV_REMOVE);
	gm_mutex_unlock(&journal->lock);
}
