// SPDX-License-Identifier: Apache-2.0
/* gpumem load: what the header of a safetensors file says about where its tensors lie. */
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/safetensors.h"
#include "tools/load/load.h"
#include "tools/ui/heap.h"

#define KERNEL_ALIGN 16 /* a tensor that is less aligned than this must be copied before use */
#define MAX_PARSED (16u << 20) /* a longer header is not parsed: that is over 100,000 tensors */

struct layout {
	uint64_t end; /* of the last tensor, or of the header, in the file */
	uint64_t bytes[GM_DATA_ALIGN]; /* of the tensors that each start offset aligns fully */
};

static void add_tensors(struct layout *layout, json_t *header, uint64_t size)
{
	const uint64_t data = layout->end;
	const char *name;
	json_t *tensor;

	json_object_foreach(header, name, tensor) {
		json_int_t begin, end;

		if (json_unpack(tensor, "{s:[II]}", "data_offsets", &begin, &end) || begin < 0 ||
		    end < begin)
			continue;
		layout->end = MAX(layout->end, data + (uint64_t)end);
		if ((uint64_t)end <= size)
			layout->bytes[-(data + (uint64_t)begin) % GM_DATA_ALIGN] +=
				(uint64_t)(end - begin);
	}
}

/* Return: whether the file begins as a safetensors file does. */
static bool read_layout(int fd, uint64_t size, struct layout *layout)
{
	struct __attribute__((packed)) {
		uint64_t length;
		char brace;
	} head;
	json_t *header = NULL;
	uint64_t length;
	char *text;

	if (pread(fd, &head, sizeof(head), 0) != sizeof(head) || head.brace != '{')
		return false;
	length = le64toh(head.length);
	if (length < strlen("{}") || length > GM_SAFETENSORS_MAX_HEADER)
		return false;
	*layout = (struct layout){ .end = sizeof(length) + length };
	/* If nothing else decides, align the start of the data, as the daemon does for cp. */
	layout->bytes[-layout->end % GM_DATA_ALIGN] = 1;
	if (length > MAX_PARSED || layout->end > size)
		return true;
	text = gm_need(malloc(length));
	if (pread(fd, text, length, sizeof(length)) == (ssize_t)length)
		header = json_loadb(text, length, JSON_ALLOW_NUL, NULL);
	add_tensors(layout, header, size);
	json_decref(header);
	free(text);
	return true;
}

/* First the most bytes that kernels can use in place, then the most that are fully aligned. */
uint32_t gm_load_start_offset(int fd, uint64_t size)
{
	uint64_t usable[KERNEL_ALIGN] = { 0 };
	struct layout layout;
	uint32_t best = 0;

	if (!read_layout(fd, size, &layout))
		return 0;
	for (uint32_t start = 0; start < GM_DATA_ALIGN; start++)
		usable[start % KERNEL_ALIGN] += layout.bytes[start];
	for (uint32_t start = 1; start < GM_DATA_ALIGN; start++) {
		uint64_t here = usable[start % KERNEL_ALIGN], there = usable[best % KERNEL_ALIGN];

		if (here > there || (here == there && layout.bytes[start] > layout.bytes[best]))
			best = start;
	}
	return best;
}

bool gm_load_is_cut_short(const struct gm_load_item *item)
{
	int fd = open(item->source, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	uint64_t size = (uint64_t)item->stat.st_size;
	struct layout layout;
	bool cut;

	if (fd < 0)
		return false;
	cut = read_layout(fd, size, &layout) ? layout.end > size : !size;
	close(fd);
	return cut;
}
