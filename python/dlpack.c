// SPDX-License-Identifier: Apache-2.0
/*
 * The part of the Python package that cannot be Python. A framework frees a tensor from any thread,
 * with or without the GIL, and even after the interpreter has gone. So a tensor holds its mapping
 * through a count that is kept here, and its deleter never enters the interpreter.
 */
#include "python/dlpack.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

/*
 * Python's stable ABI, which the interpreter provides. Declaring it here spares the build Python's
 * headers, and lets one binary serve every version.
 */
void *PyCapsule_New(void *pointer, const char *name, void (*destructor)(void *capsule));
int PyCapsule_IsValid(void *capsule, const char *name);
void *PyCapsule_GetPointer(void *capsule, const char *name);
void *PyErr_NoMemory(void);

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"
#define DL_FLAG_READ_ONLY 1u

struct dl_tensor {
	uint64_t data;
	int32_t device_type, device_id;
	int32_t ndim;
	uint8_t code, bits;
	uint16_t lanes;
	int64_t *shape, *strides;
	uint64_t byte_offset;
};

struct dl_legacy {
	struct dl_tensor tensor;
	void *context;
	void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
	uint32_t major, minor;
	void *context;
	void (*deleter)(struct dl_versioned *self);
	uint64_t flags;
	struct dl_tensor tensor;
};

enum {
	DL_CPU = 1,
	DL_CUDA = 2
};

struct gm_py_mapping {
	atomic_size_t references;
	struct gpumem_buffer *buffer;
	uint64_t address, size; /* as attached. A reload leaves the tensors within these. */
	LIST_ENTRY(gm_py_mapping) link;
};

static LIST_HEAD(, gm_py_mapping) mappings;
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;

struct loan {
	union {
		struct dl_legacy legacy;
		struct dl_versioned versioned;
	};
	struct gm_py_mapping *mapping;
	int64_t shape_and_strides[];
};

static void lock_mappings(void)
{
	pthread_mutex_lock(&mappings_lock);
}

static void unlock_mappings(void)
{
	pthread_mutex_unlock(&mappings_lock);
}

__attribute__((constructor)) static void survive_forks(void)
{
	pthread_atfork(lock_mappings, unlock_mappings, unlock_mappings);
}

struct gm_py_mapping *gm_py_mapping_new(struct gpumem_buffer *buffer)
{
	struct gm_py_mapping *mapping = malloc(sizeof(*mapping));

	if (!mapping) {
		gpumem_detach(buffer);
		return NULL;
	}
	atomic_init(&mapping->references, 1);
	mapping->buffer = buffer;
	mapping->address = gpumem_buffer_pointer(buffer);
	mapping->size = gpumem_buffer_size(buffer);
	lock_mappings();
	LIST_INSERT_HEAD(&mappings, mapping, link);
	unlock_mappings();
	return mapping;
}

struct gm_py_mapping *gm_py_mapping_find(uint64_t address, struct gpumem_buffer **buffer)
{
	struct gm_py_mapping *mapping;

	lock_mappings();
	LIST_FOREACH(mapping, &mappings, link)
		if (address - mapping->address < mapping->size)
			break;
	if (mapping) {
		atomic_fetch_add(&mapping->references, 1);
		*buffer = mapping->buffer;
	}
	unlock_mappings();
	return mapping;
}

void gm_py_mapping_put(struct gm_py_mapping *mapping)
{
	bool last;

	lock_mappings();
	last = atomic_fetch_sub(&mapping->references, 1) == 1;
	if (last)
		LIST_REMOVE(mapping, link);
	unlock_mappings();
	if (!last)
		return;
	gpumem_detach(mapping->buffer);
	free(mapping);
}

static void end_loan(struct loan *loan)
{
	gm_py_mapping_put(loan->mapping);
	free(loan);
}

static void delete_legacy(struct dl_legacy *self)
{
	end_loan(self->context);
}

static void delete_versioned(struct dl_versioned *self)
{
	end_loan(self->context);
}

/* A consumer renames the capsule when it takes the tensor. If none did, the loan ends here. */
static void destroy_capsule(void *capsule)
{
	if (PyCapsule_IsValid(capsule, LEGACY_NAME))
		end_loan(PyCapsule_GetPointer(capsule, LEGACY_NAME));
	else if (PyCapsule_IsValid(capsule, VERSIONED_NAME))
		end_loan(PyCapsule_GetPointer(capsule, VERSIONED_NAME));
}

static struct dl_tensor describe(struct loan *loan, const struct gm_py_view *view)
{
	const struct gpumem_buffer *buffer = loan->mapping->buffer;
	bool host = gpumem_buffer_flags(buffer) & GPUMEM_BUFFER_HOST;
	int64_t *shape = loan->shape_and_strides, *strides = shape + view->ndim;
	int64_t stride = 1;

	for (int i = view->ndim - 1; i >= 0; i--) {
		shape[i] = view->shape[i];
		strides[i] = stride;
		if (shape[i])
			stride *= shape[i];
	}
	return (struct dl_tensor){
		.data = view->address,
		.device_type = host ? DL_CPU : DL_CUDA,
		.device_id = host ? 0 : gpumem_buffer_ordinal(buffer),
		.ndim = view->ndim,
		.code = view->code,
		.bits = view->bits,
		.lanes = 1,
		.shape = shape,
		.strides = strides,
	};
}

void *gm_py_capsule_new(struct gm_py_mapping *mapping, const struct gm_py_view *view)
{
	struct loan *loan = malloc(sizeof(*loan) + 2 * sizeof(int64_t) * view->ndim);
	bool writable = gpumem_buffer_flags(mapping->buffer) & GPUMEM_BUFFER_WRITABLE;
	void *capsule;

	if (!loan)
		return PyErr_NoMemory();
	atomic_fetch_add(&mapping->references, 1);
	loan->mapping = mapping;
	if (view->versioned)
		loan->versioned = (struct dl_versioned){ .major = 1,
							 .minor = 1,
							 .context = loan,
							 .deleter = delete_versioned,
							 .flags = writable ? 0 : DL_FLAG_READ_ONLY,
							 .tensor = describe(loan, view) };
	else
		loan->legacy = (struct dl_legacy){ describe(loan, view), loan, delete_legacy };

	capsule = PyCapsule_New(loan, view->versioned ? VERSIONED_NAME : LEGACY_NAME,
				destroy_capsule);
	if (!capsule)
		end_loan(loan);
	return capsule;
}
