// SPDX-License-Identifier: Apache-2.0
/*
 * What may be the head of a safetensors file. The first byte of the input says where to cut the
 * rest into two writes, and the second how large the file was made beforehand.
 */
#include "common/safetensors.h"
#include "tests/fuzz/daemon.h"

/* The format, read another way. Return: where the tensors begin, or 0. */
static uint64_t payload_of(const uint8_t *head, size_t size)
{
	uint64_t length = 0;

	if (size < 8 || (size > 8 && head[8] != '{'))
		return 0;
	for (int i = 7; i >= 0; i--)
		length = length << 8 | head[i];
	return length >= 2 && length <= 100000000 ? 8 + length : 0;
}

static void check_start(uint32_t start, const uint8_t *head, size_t size)
{
	uint64_t payload = payload_of(head, size);

	REQUIRE(start < GM_DATA_ALIGN);
	REQUIRE(payload ? (start + payload) % GM_DATA_ALIGN == 0 : !start);
}

static void put(struct gm_file *file, const uint8_t *data, size_t from, size_t to)
{
	REQUIRE(from == to ||
		gm_file_write(&(struct gm_op){ 0 }, daemon_fs(), file, from,
			      (const char *)data + from, to - from, NULL) == (ssize_t)(to - from));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	/* A start pushes these over the edge of a block, or of a granule. */
	static const size_t sizes[] = { 0, 256, DAEMON_GRANULE - 1, DAEMON_GRANULE,
					3 * DAEMON_GRANULE };
	struct fuzz_input input = { data, size };
	size_t cut = fuzz_byte(&input), length = sizes[fuzz_byte(&input) % COUNT(sizes)];
	struct gm_file *file;
	uint8_t *expected;

	if (input.size > DAEMON_GRANULE)
		return 0;
	check_start(gm_safetensors_start((const char *)input.data, input.size), input.data,
		    input.size);

	file = daemon_file(0, "model.safetensors", 0);
	REQUIRE(!gm_file_truncate(&(struct gm_op){ 0 }, daemon_fs(), file->node, length));
	cut = cut && cut < input.size ? cut : input.size;
	put(file, input.data, 0, cut);
	put(file, input.data, cut, input.size);
	check_start(daemon_stat(file->node).start, input.data, cut);

	length = length > input.size ? length : input.size;
	expected = calloc(length + 1, 1);
	memcpy(expected, input.data, input.size);
	daemon_check_bytes(file, expected, length);
	free(expected);
	daemon_reset();
	return 0;
}
