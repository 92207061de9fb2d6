// SPDX-License-Identifier: Apache-2.0
/* gpumem load: refusing to replace a model by an incomplete download, or by another owner's. */
#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>

#include "tools/cmd/files.h"
#include "tools/load/load.h"
#include "tools/ui/text.h"

#define MAX_INDEX (64 << 20) /* a larger index is not read */
#define SHARD_DIGITS 5 /* model-00001-of-00002.safetensors */
/* What a trainer saves beside the weights, in the same formats. */
#define NOT_WEIGHTS "*/@(training_args|optimizer|scheduler|scaler|rng_state)*([!/])"

static bool is_file_like(const struct gm_load_item *item, const char *pattern)
{
	return S_ISREG(item->stat.st_mode) && !fnmatch(pattern, item->name, FNM_EXTMATCH);
}

static bool is_weights(const struct gm_load_item *item)
{
	return is_file_like(item, GM_WEIGHTS) && !is_file_like(item, NOT_WEIGHTS);
}

/* The length of "/a" in "/a/b". */
static int folder_length(const struct gm_load_item *item)
{
	const char *slash = strrchr(item->name, '/');

	return slash ? (int)(slash - item->name) : 0;
}

/* Whether @list has weights directly in the folder that @item's name lies in. */
static bool has_weights_beside(const struct gm_load_list *list, const struct gm_load_item *item)
{
	int length = folder_length(item);

	for (size_t i = 0; i < list->count; i++) {
		const struct gm_load_item *other = &list->items[i];

		if (!strncmp(other->name, item->name, (size_t)length) &&
		    folder_length(other) == length && is_weights(other))
			return true;
	}
	return false;
}

static bool has_beside(const struct gm_load_list *list, const struct gm_load_item *item,
		       const char *file)
{
	char *name = gm_format("%.*s/%s", folder_length(item), item->name, file);
	bool found = gm_load_find(list, name);

	free(name);
	return found;
}

/* The functions that find a gap return its description, which the caller frees, or NULL. */

static json_t *read_json(const struct gm_load_item *item)
{
	return item && item->stat.st_size <= MAX_INDEX ? json_load_file(item->source, 0, NULL) :
							 NULL;
}

/* A download often has the index of a format that it skipped. That is no gap. */
static char *gap_in_index(const struct gm_load_list *list, const struct gm_load_item *item)
{
	json_t *index = read_json(item), *shard;
	const char *tensor, *missing = NULL;
	bool any = false;
	char *gap = NULL;

	json_object_foreach(json_object_get(index, "weight_map"), tensor, shard) {
		if (!json_is_string(shard))
			continue;
		if (has_beside(list, item, json_string_value(shard)))
			any = true;
		else if (!missing)
			missing = json_string_value(shard);
	}
	if (missing && (any || !has_weights_beside(list, item)))
		gap = gm_format("lacks %.255s, which %s names", missing, item->name + 1);
	else if (!index && item->stat.st_size <= MAX_INDEX && has_weights_beside(list, item))
		gap = gm_format("has a %s that is not valid JSON", item->name + 1);
	json_decref(index);
	return gap;
}

/* Where the shard's number is in its name, or NULL if it is not named as a shard. */
static const char *shard_number(const struct gm_load_item *item)
{
	static const char digits[] = "0123456789";
	const char *of = is_weights(item) ? strstr(item->name + folder_length(item), "-of-") : NULL;

	if (!of || of - item->name < SHARD_DIGITS ||
	    strspn(of - SHARD_DIGITS, digits) != SHARD_DIGITS ||
	    strspn(of + strlen("-of-"), digits) < SHARD_DIGITS)
		return NULL;
	return of - SHARD_DIGITS;
}

static char *shard_name(const struct gm_load_item *item, const char *number, long wanted)
{
	return gm_format("%.*s%0*ld%s", (int)(number - item->name), item->name, SHARD_DIGITS,
			 wanted, number + SHARD_DIGITS);
}

/* Each shard looks for both neighbours. Some models count from 0, and so end one short. */
static char *gap_in_numbers(const struct gm_load_list *list, const struct gm_load_item *item)
{
	const char *number = shard_number(item);
	char *name, *gap = NULL;
	long own, last;

	if (!number)
		return NULL;
	own = strtol(number, NULL, 10);
	last = strtol(number + SHARD_DIGITS + strlen("-of-"), NULL, 10);
	name = shard_name(item, number, 0);
	last -= !!gm_load_find(list, name);
	free(name);
	for (long other = own - 1; !gap && other <= own + 1; other += 2) {
		name = shard_name(item, number, other);
		if (other >= 1 && other <= last && !gm_load_find(list, name))
			gap = gm_format("lacks %s", name + 1);
		free(name);
	}
	return gap;
}

static char *gap_in(const struct gm_load_list *list)
{
	char *gap = NULL;

	for (size_t i = 0; !gap && i < list->count; i++) {
		const struct gm_load_item *item = &list->items[i];

		if (is_file_like(item, "*.@(safetensors|bin).index?(.*).json"))
			gap = gap_in_index(list, item);
		else if (is_file_like(item, "*.safetensors") && gm_load_is_cut_short(item))
			gap = gm_format("has only a part of %s", item->name + 1);
		else
			gap = gap_in_numbers(list, item);
	}
	return gap;
}

/* Whether the source still describes the model whose weights were @old. */
static bool expects(const struct gm_load_list *list, const struct gm_load_item *old)
{
	char *folder = gm_format("%.*s", folder_length(old), old->name);
	bool found = gm_load_find(list, folder);

	/* A diffusers pipeline lists its folders. */
	if (!found) {
		json_t *pipeline = read_json(gm_load_find(list, "/model_index.json"));

		found = json_is_string(json_array_get(json_object_get(pipeline, folder + 1), 0));
		json_decref(pipeline);
	}
	free(folder);
	return found;
}

/* Whether the source has the shards that the index @old names. */
static bool needs_index(const struct gm_load_list *list, const struct gm_load_item *old)
{
	json_t *index = read_json(old);
	const char *shard = json_string_value(
		json_object_iter_value(json_object_iter(json_object_get(index, "weight_map"))));
	bool found = shard && strstr(shard, "-of-") && has_beside(list, old, shard);

	json_decref(index);
	return found;
}

/* What only a look at the old version shows. */
static char *gap_since(const struct gm_load_list *list, const struct gm_load_list *old)
{
	for (size_t i = 0; i < old->count; i++) {
		const struct gm_load_item *item = &old->items[i];
		bool index = is_file_like(item, "*.index.json");

		if (!(index || is_weights(item)) || gm_load_find(list, item->name) ||
		    !gm_load_is_loaded(item))
			continue;
		if (index ? needs_index(list, item) :
			    expects(list, item) && !has_weights_beside(list, item))
			return gm_format("lacks %s", item->name + 1);
	}
	return NULL;
}

static bool is_whole_model(const struct gm_load_list *old)
{
	char *gap = gap_in(old);
	bool whole = false;

	for (size_t i = 0; !gap && !whole && i < old->count; i++)
		whole = is_weights(&old->items[i]);
	free(gap);
	return whole;
}

static bool check_whole(const struct gm_load *load, const struct gm_load_list *list,
			const struct gm_load_list *old)
{
	char *gap = gap_in(list) ?: gap_since(list, old);
	const char *source = list->items[0].source;
	bool ok = true;

	if (gap && is_whole_model(old))
		ok = gm_load_fail(source,
				  "%s, so it does not replace the whole model in %s; "
				  "download the rest, or remove that folder first",
				  gap, load->target);
	else if (gap && !load->quiet)
		gm_warn("%s: warning: it %s", source, gap);
	free(gap);
	return ok;
}

/* "OWNER/NAME" from hf:OWNER/NAME[@REVISION], or from a path through models--OWNER--NAME. */
static char *hub_name(const char *origin)
{
	const char *owner = strstr(origin, "/models--"), *name;

	if (!strncmp(origin, "hf:", strlen("hf:"))) {
		owner = origin + strlen("hf:");
		return gm_format("%.*s", (int)strcspn(owner, "@"), owner);
	}
	if (!owner)
		return NULL;
	owner += strlen("/models--");
	name = memmem(owner, strcspn(owner, "/"), "--", 2);
	if (!name)
		return NULL;
	return gm_format("%.*s/%.*s", (int)(name - owner), owner, (int)strcspn(name + 2, "/"),
			 name + 2);
}

static bool check_owner(const struct gm_load *load, const char *given)
{
	char real[PATH_MAX];
	char *old = hub_name(load->origin), *new = realpath(given, real) ? hub_name(real) : NULL;
	bool clash = old && new &&strcasecmp(old, new) && !strcasecmp(basename(old), basename(new));

	if (clash)
		gm_load_fail(load->target,
			     "holds %s, and %s is another owner's model; "
			     "remove it, or choose another name with -T",
			     old, new);
	free(old);
	free(new);
	return !clash;
}

bool gm_load_check_model(const struct gm_load *load, const char *given,
			 const struct gm_load_list *list, const struct gm_load_list *old)
{
	const struct gm_load_item *top = &list->items[0];

	if (S_ISREG(top->stat.st_mode))
		return !old->count || fnmatch("*.safetensors", top->source, 0) ||
		       !gm_load_is_cut_short(top) || gm_load_is_cut_short(&old->items[0]) ||
		       gm_load_fail(top->source,
				    "ends before its tensors do, so it does not replace %s",
				    load->target);
	return check_owner(load, given) && check_whole(load, list, old);
}
