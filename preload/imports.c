// SPDX-License-Identifier: Apache-2.0
/*
 * A program that is linked to a driver function newer than classes.h calls it with no hook between.
 * So the relocations of each loaded object are searched for one, at each allocation and at each
 * dlsym(), which is how a program reaches a library that it has just opened.
 */
#include <link.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "preload/preload.h"

/* The driver is asked about these afterwards, since dlsym() must not be called during the walk. */
struct suspect {
	struct suspect *next;
	char name[];
};

struct search {
	struct suspect *suspects;
	bool started;
};

/* The dynamic linker's lock guards these, which dl_iterate_phdr() holds. */
static unsigned long long loads, unloads;
static void *searched;

atomic_bool gm_has_memory;

static int compare(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static void keep(void *unused)
{
	(void)unused;
}

static uintptr_t value_of(const ElfW(Dyn) * entry, ElfW(Sxword) tag)
{
	while (entry->d_tag != DT_NULL && entry->d_tag != tag)
		entry++;
	return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* The dynamic linker relocates these entries, unless the section is read-only. */
static const void *table_of(const ElfW(Dyn) * dynamic, uintptr_t base, ElfW(Sxword) tag)
{
	const uintptr_t value = value_of(dynamic, tag);

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return (const void *)(value && value < base ? value + base : value);
}

static void search_table(const ElfW(Dyn) * dynamic, uintptr_t base, ElfW(Sxword) tag,
			 ElfW(Sxword) size_tag, struct search *search)
{
	const ElfW(Rela) *list = table_of(dynamic, base, tag);
	const ElfW(Sym) *symbols = table_of(dynamic, base, DT_SYMTAB);
	const char *strings = table_of(dynamic, base, DT_STRTAB);
	const size_t count =
		list && symbols && strings ? value_of(dynamic, size_tag) / sizeof(*list) : 0;

	for (size_t i = tag == DT_RELA ? value_of(dynamic, DT_RELACOUNT) : 0; i < count; i++) {
		const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(list[i].r_info)];
		const char *name = strings + symbol->st_name;
		struct suspect *suspect;
		size_t size;

		if (symbol->st_shndx != SHN_UNDEF || !gm_lookup_is_unclassed(name))
			continue;
		size = strlen(name) + 1;
		suspect = malloc(sizeof(*suspect) + size);
		if (!suspect)
			continue;
		memcpy(suspect->name, name, size);
		suspect->next = search->suspects;
		search->suspects = suspect;
	}
}

static int search_object(struct dl_phdr_info *object, size_t size, void *data)
{
	struct search *search = data;

	(void)size;
	if (!search->started && object->dlpi_adds == loads)
		return 1;
	search->started = true;
	loads = object->dlpi_adds;
	/* Another object may have come to lie where one that was searched did. */
	if (object->dlpi_subs != unloads) {
		tdestroy(searched, keep);
		searched = NULL;
		unloads = object->dlpi_subs;
	}
	if (tfind(object->dlpi_phdr, &searched, compare))
		return 0;
	tsearch(object->dlpi_phdr, &searched, compare);
	for (const ElfW(Phdr) *part = object->dlpi_phdr;
	     part < object->dlpi_phdr + object->dlpi_phnum; part++) {
		/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
		const ElfW(Dyn) *dynamic = (const void *)(object->dlpi_addr + part->p_vaddr);

		if (part->p_type != PT_DYNAMIC)
			continue;
		search_table(dynamic, object->dlpi_addr, DT_RELA, DT_RELASZ, search);
		search_table(dynamic, object->dlpi_addr, DT_JMPREL, DT_PLTRELSZ, search);
	}
	return 0;
}

void gm_imports_check(void)
{
	struct search search = { 0 };

	if (!gm_run.swappable)
		return;
	gm_has_memory = true;
	dl_iterate_phdr(search_object, &search);
	while (search.suspects) {
		struct suspect *suspect = search.suspects;
		char reason[96];

		snprintf(reason, sizeof(reason), "the program links to %.50s, which is unknown",
			 suspect->name);
		if (gm_real_dlsym(gm_real()->library, suspect->name))
			gm_file_hold_all(reason);
		search.suspects = suspect->next;
		free(suspect);
	}
}
