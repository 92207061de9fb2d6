// SPDX-License-Identifier: Apache-2.0
/*
 * The base class of gpumem.use. It is in C for speed, and because KeyboardInterrupt can be raised
 * between any two lines of Python: here a use is either begun and recorded, or not begun.
 *
 * The subclass, in gpumem/_use.py, has "_group" and "_begin". The group has "quick", the buffers'
 * pointers as bytes or None, and "thread.uses", a list with an item for each use of the group that
 * this thread has begun. Whatever cannot be done at once is left to _begin().
 */
#include "python/use.h"

#include <stddef.h>
#include <sys/types.h>

/* Python's stable ABI, declared here for the reason that dlpack.c gives. */
struct py_slot {
	int slot;
	void *value;
};

struct py_spec {
	const char *name;
	int size, item_size;
	unsigned int flags;
	struct py_slot *slots;
};

struct py_method {
	const char *name;
	void *(*function)(void *self, void *arguments);
	int flags;
	const char *doc;
};

#define PY_TP_METHODS 64
#define PY_TPFLAGS_BASETYPE (1u << 10)
#define PY_METH_VARARGS 1
#define PY_METH_NOARGS 4

extern char py_none __asm__("_Py_NoneStruct");
extern void *PyExc_RuntimeError;

void Py_IncRef(void *object);
void Py_DecRef(void *object);
void *PyType_FromSpec(struct py_spec *spec);
void *PyUnicode_InternFromString(const char *text);
void *PyObject_GetAttr(void *object, void *name);
void *PyObject_CallMethod(void *object, const char *name, const char *format, ...);
int PyBytes_AsStringAndSize(void *bytes, char **data, ssize_t *size);
int PyDict_SetItem(void *dict, void *key, void *value);
void *PyDict_GetItem(void *dict, void *key);
int PyDict_DelItem(void *dict, void *key);
int PyList_Append(void *list, void *item);
int PyList_SetSlice(void *list, ssize_t low, ssize_t high, void *items);
ssize_t PySet_Size(void *set);
void *PyErr_Format(void *type, const char *format, ...);

#define BEGINNING (-1)

static struct {
	void *open, *unsettled;
	void *group, *quick, *thread, *uses;
	size_t header;
} python;

/* The library's number for the use, BEGINNING, or 0. */
static int *number_of(void *use)
{
	return (int *)((char *)use + python.header);
}

/* Return: the attribute, or NULL. The reference to @object, which may be NULL, is dropped. */
static void *follow(void *object, void *name)
{
	void *found = object ? PyObject_GetAttr(object, name) : NULL;

	Py_DecRef(object);
	return found;
}

int gm_py_use_begin(void *use, struct gpumem_buffer *const *buffers, size_t count,
		    unsigned int flags, int timeout_ms)
{
	int result = gpumem_use_begin(buffers, count, flags, timeout_ms);

	if (result > 0)
		*number_of(use) = result;
	return result;
}

static bool begin(void *use, void *group)
{
	void *quick = PyObject_GetAttr(group, python.quick), *result;
	ssize_t size;
	char *data;

	if (!quick)
		return false;
	if (quick != &py_none && !PySet_Size(python.unsettled) &&
	    !PyBytes_AsStringAndSize(quick, &data, &size))
		gm_py_use_begin(use, (void *)data, size / sizeof(void *), GPUMEM_TRY, 0);
	Py_DecRef(quick);
	if (*number_of(use) > 0)
		return true;
	result = PyObject_CallMethod(use, "_begin", NULL);
	Py_DecRef(result);
	return result;
}

static void end(void *use)
{
	if (*number_of(use) > 0)
		gpumem_use_end(*number_of(use));
	*number_of(use) = 0;
}

static void *enter(void *use, void *unused __attribute__((unused)))
{
	void *group, *uses = NULL;
	bool done;

	if (*number_of(use))
		return PyErr_Format(PyExc_RuntimeError,
				    "this use is under way already; call gpumem.use() again");
	*number_of(use) = BEGINNING;
	group = PyObject_GetAttr(use, python.group);
	if (group)
		uses = follow(PyObject_GetAttr(group, python.thread), python.uses);
	done = uses && begin(use, group) && !PyDict_SetItem(python.open, use, uses);
	if (done && PyList_Append(uses, &py_none)) {
		PyDict_DelItem(python.open, use);
		done = false;
	}
	Py_DecRef(uses);
	Py_DecRef(group);
	if (!done) {
		end(use);
		return NULL;
	}
	Py_IncRef(use);
	return use;
}

static void *leave(void *use, void *unused __attribute__((unused)))
{
	void *uses = PyDict_GetItem(python.open, use);

	if (uses) {
		end(use);
		if (PyList_SetSlice(uses, 0, 1, NULL) || PyDict_DelItem(python.open, use))
			return NULL;
	}
	Py_IncRef(&py_none);
	return &py_none;
}

void *gm_py_use_type(size_t header, void *open, void *unsettled)
{
	static struct py_method methods[] = {
		{ "__enter__", enter, PY_METH_NOARGS, NULL },
		{ "__exit__", leave, PY_METH_VARARGS, NULL },
		{ 0 },
	};
	struct py_slot slots[] = { { PY_TP_METHODS, methods }, { 0 } };
	struct py_spec spec = { "gpumem._Use", (int)(header + sizeof(void *)), 0,
				PY_TPFLAGS_BASETYPE, slots };

	Py_IncRef(open);
	Py_IncRef(unsettled);
	python.header = header;
	python.open = open;
	python.unsettled = unsettled;
	python.group = PyUnicode_InternFromString("_group");
	python.quick = PyUnicode_InternFromString("quick");
	python.thread = PyUnicode_InternFromString("thread");
	python.uses = PyUnicode_InternFromString("uses");
	if (!python.group || !python.quick || !python.thread || !python.uses)
		return NULL;
	return PyType_FromSpec(&spec);
}
