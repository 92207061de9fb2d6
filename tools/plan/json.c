// SPDX-License-Identifier: Apache-2.0
/* Reads a schedule from JSON. libgpumem derives the lifetimes; this turns names into numbers. */
#include <jansson.h>
#include <string.h>

#include "common/size.h"
#include "tools/plan/plan.h"

#define MAX_JSON ((size_t)256 << 20)
#define MAX_EXACT_REAL 0x1p53
#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct value {
	const char *name;
	uint64_t size, alignment;
	const char *alias;
	unsigned int flags;
	unsigned int copies; /* how many output rows it has so far */
};

struct reader {
	struct plan_table *table;
	struct gpumem_plan_schedule *schedule;
	struct value *values;
	int value_count;
	json_t *value_numbers, *body_numbers; /* by name */
	char subject[256]; /* what is being read, for messages */
};

#define DIE(reader, format, ...) \
	plan_die((reader)->table->source, 0, "%s: " format, (reader)->subject, ##__VA_ARGS__)

static void begin(struct reader *reader, const char *kind, const char *name)
{
	snprintf(reader->subject, sizeof(reader->subject), name ? "%s '%.200s'" : "%s", kind, name);
}

static int check(const struct reader *reader, int ret)
{
	if (ret < 0)
		DIE(reader, "cannot add it: %s", strerror(-ret));
	return ret;
}

/* A misspelt key would silently shorten a lifetime, so none is ignored. */
static void check_keys(const struct reader *reader, json_t *object, const char *const *known)
{
	const char *key;
	json_t *member;

	if (!json_is_object(object))
		DIE(reader, "must be an object");
	json_object_foreach(object, key, member) {
		const char *const *match = known;

		while (*match && strcmp(*match, key) != 0)
			match++;
		if (!*match && strcmp(key, "comment") != 0)
			DIE(reader, "unknown key '%.200s'; gpumem-plan(1) lists the keys", key);
	}
}

/* A null member counts as absent. */
static json_t *get(const json_t *object, const char *key)
{
	json_t *member = json_object_get(object, key);

	return json_is_null(member) ? NULL : member;
}

static json_t *get_typed(const struct reader *reader, const json_t *object, const char *key,
			 json_type type)
{
	static const char *const names[] = {
		[JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string"
	};
	json_t *member = get(object, key);

	if (member && json_typeof(member) != type)
		DIE(reader, "'%.200s' must be %s", key, names[type]);
	return member;
}

static uint64_t read_bytes(const struct reader *reader, const json_t *json, const char *what)
{
	double real = json_number_value(json);
	uint64_t bytes;

	if (real < 0)
		DIE(reader, "the %s is negative", what);
	if (json_is_integer(json))
		return json_integer_value(json);
	if (json_is_real(json) && real <= MAX_EXACT_REAL && real == (double)(uint64_t)real)
		return (uint64_t)real;
	if (!json_is_string(json) || gm_size_parse(json_string_value(json), 0, &bytes))
		DIE(reader, "the %s must be a whole number, or a string such as \"4M\"", what);
	return bytes;
}

static int look_up(const struct reader *reader, const json_t *numbers, const char *name)
{
	const json_t *number = json_object_get(numbers, name);

	if (!number)
		DIE(reader, "'%.200s' is not in \"%s\"", name,
		    numbers == reader->body_numbers ? "bodies" : "buffers");
	return (int)json_integer_value(number);
}

/* Element @n of the list of names under @key, where one name counts as a list; or NULL. */
static const char *name_at(const struct reader *reader, const json_t *object, const char *key,
			   size_t n)
{
	const json_t *names = get(object, key);
	const json_t *name = json_is_array(names) ? json_array_get(names, n) : n ? NULL : names;

	if (name && !json_is_string(name))
		DIE(reader, "'%s' must be a name or a list of names", key);
	return json_string_value(name);
}

static void set_number(json_t *numbers, const char *name, int number)
{
	if (json_object_set_new(numbers, name, json_integer(number)))
		gm_need(NULL);
}

static void read_value(struct reader *reader, const char *name, json_t *json)
{
	struct value value = { .name = name, .alignment = 1 };
	const json_t *size = json;

	begin(reader, "buffer", name);
	if (!*name)
		DIE(reader, "the name is empty");
	if (json_is_object(json)) {
		check_keys(reader, json, LIST("size", "alignment", "alias"));
		size = get(json, "size");
		value.alias = json_string_value(get_typed(reader, json, "alias", JSON_STRING));
		if (get(json, "alignment"))
			value.alignment = read_bytes(reader, get(json, "alignment"), "alignment");
	}
	if (!value.alignment)
		DIE(reader, "the alignment must be at least 1");
	if (!size == !value.alias)
		DIE(reader, "needs either a size or an alias");
	if (size)
		value.size = read_bytes(reader, size, "size");
	set_number(reader->value_numbers, name, reader->value_count);
	reader->values[reader->value_count++] = value;
}

static struct value *find_value(const struct reader *reader, const char *name)
{
	return &reader->values[look_up(reader, reader->value_numbers, name)];
}

static void set_flags(struct reader *reader, const json_t *root, const char *key,
		      unsigned int flags)
{
	const char *name;

	begin(reader, key, NULL);
	for (size_t i = 0; (name = name_at(reader, root, key, i)); i++)
		find_value(reader, name)->flags |= flags;
}

static void select_only(struct reader *reader, char *names)
{
	begin(reader, "--only", NULL);
	for (int i = 0; i < reader->value_count; i++)
		reader->values[i].flags |= GPUMEM_PLAN_EXCLUDED;
	while (names)
		find_value(reader, strsep(&names, ","))->flags &= ~GPUMEM_PLAN_EXCLUDED;
}

static void declare_values(struct reader *reader)
{
	for (int i = 0; i < reader->value_count; i++) {
		const struct value *value = &reader->values[i];

		begin(reader, "buffer", value->name);
		check(reader,
		      gpumem_plan_schedule_add_value(reader->schedule, value->name, value->size,
						     value->alignment, value->flags));
	}
	for (int i = 0; i < reader->value_count; i++) {
		const struct value *value = &reader->values[i];

		if (!value->alias)
			continue;
		begin(reader, "buffer", value->name);
		if (gpumem_plan_schedule_set_alias(
			    reader->schedule, i,
			    look_up(reader, reader->value_numbers, value->alias)))
			DIE(reader, "a parameter or a constant cannot be an alias");
	}
}

static void read_values(struct reader *reader, const json_t *root,
			const struct plan_selection *selection)
{
	json_t *buffers = get_typed(reader, root, "buffers", JSON_OBJECT), *json;
	const char *name;

	reader->values = gm_need(calloc(json_object_size(buffers) + 1, sizeof(struct value)));
	json_object_foreach(buffers, name, json)
		read_value(reader, name, json);
	set_flags(reader, root, "parameters", GPUMEM_PLAN_PARAMETER);
	set_flags(reader, root, "outputs", GPUMEM_PLAN_OUTPUT);
	set_flags(reader, root, "constants",
		  GPUMEM_PLAN_PARAMETER | (selection->constants ? 0 : GPUMEM_PLAN_EXCLUDED));
	if (selection->only)
		select_only(reader, selection->only);
	declare_values(reader);
}

static void add_operand(const struct reader *reader, int body, enum gpumem_plan_role role,
			const char *name)
{
	const json_t *numbers =
		role > GPUMEM_PLAN_DEFINES ? reader->body_numbers : reader->value_numbers;

	check(reader, gpumem_plan_schedule_add_operand(reader->schedule, body, role,
						       look_up(reader, numbers, name)));
}

static void add_operands(const struct reader *reader, int body, const json_t *operation,
			 const char *key, enum gpumem_plan_role role)
{
	const char *name;

	for (size_t i = 0; (name = name_at(reader, operation, key, i)); i++)
		add_operand(reader, body, role, name);
}

/* "reuse" is either true, for every buffer that the operation reads, or a list of some of them. */
static void add_reads(const struct reader *reader, int body, const json_t *operation)
{
	const json_t *reuse = get(operation, "reuse");
	json_t *reusable;
	const char *name;

	if (!reuse || json_is_boolean(reuse)) {
		add_operands(reader, body, operation, "reads",
			     json_is_true(reuse) ? GPUMEM_PLAN_MAY_REUSE : GPUMEM_PLAN_READS);
		return;
	}
	reusable = gm_need(json_object());
	for (size_t i = 0; (name = name_at(reader, operation, "reuse", i)); i++)
		set_number(reusable, name, 0);
	for (size_t i = 0; (name = name_at(reader, operation, "reads", i)); i++)
		if (!json_object_get(reusable, name))
			add_operand(reader, body, GPUMEM_PLAN_READS, name);
	json_decref(reusable);
	add_operands(reader, body, operation, "reuse", GPUMEM_PLAN_MAY_REUSE);
}

static void read_body(struct reader *reader, int body, const char *body_name,
		      const json_t *operations)
{
	json_t *operation;
	size_t i;

	json_array_foreach(operations, i, operation) {
		const char *name = json_string_value(json_object_get(operation, "name"));
		char position[256];

		snprintf(position, sizeof(position), "%.200s[%zu]", body_name, i);
		begin(reader, "operation", name ?: position);
		check_keys(reader, operation,
			   LIST("name", "reads", "defines", "reuse", "call", "branch", "loop"));
		get_typed(reader, operation, "name", JSON_STRING);
		check(reader,
		      gpumem_plan_schedule_add_operation(reader->schedule, body, name ?: position));
		add_reads(reader, body, operation);
		add_operands(reader, body, operation, "defines", GPUMEM_PLAN_DEFINES);
		add_operands(reader, body, operation, "call", GPUMEM_PLAN_RUNS_ONCE);
		add_operands(reader, body, operation, "branch", GPUMEM_PLAN_RUNS_ONCE);
		add_operands(reader, body, operation, "loop", GPUMEM_PLAN_REPEATS);
	}
}

static void read_bodies(struct reader *reader, const json_t *root)
{
	json_t *program, *bodies, *operations;
	const char *name;

	begin(reader, "the schedule", NULL);
	program = get_typed(reader, root, "operations", JSON_ARRAY);
	bodies = get_typed(reader, root, "bodies", JSON_OBJECT);
	json_object_foreach(bodies, name, operations) {
		get_typed(reader, bodies, name, JSON_ARRAY);
		set_number(reader->body_numbers, name,
			   check(reader, gpumem_plan_schedule_add_body(reader->schedule, name)));
	}
	read_body(reader, 0, "operations", program);
	json_object_foreach(bodies, name, operations)
		read_body(reader, look_up(reader, reader->body_numbers, name), name, operations);
}

/* A buffer's later definitions are NAME#2, NAME#3 and so on, passing over names in use. */
static const char *next_id(const struct reader *reader, struct value *value)
{
	struct obstack *strings = &reader->table->strings;
	const char *id;

	if (!value->copies++)
		return obstack_copy0(strings, value->name, strlen(value->name));
	for (;; value->copies++) {
		obstack_printf(strings, "%s#%u", value->name, value->copies);
		id = plan_finish_cells(strings);
		if (!json_object_get(reader->value_numbers, id))
			return id;
	}
}

static void add_rows(const struct reader *reader, int instances)
{
	int *row_of = gm_need(calloc(instances + 1, sizeof(*row_of)));
	struct plan_table *table = reader->table;
	struct obstack *strings = &table->strings;

	table->header = "id,lower,upper,size,shares,";
	for (int i = 0; i < instances; i++) {
		struct plan_row row = { .offset = GPUMEM_PLAN_NONE };
		int value, shares;

		gpumem_plan_get_instance(table->plan, i, &value, &row.buffer, &shares, &row.lower,
					 &row.upper);
		if (row.buffer < 0)
			continue;
		row.id = next_id(reader, &reader->values[value]);
		row.size = reader->values[value].size;
		row.shares = shares < 0 ? -1 : row_of[shares];
		plan_add_cell(strings, row.id);
		plan_add_number(strings, row.lower);
		plan_add_number(strings, row.upper);
		plan_add_number(strings, (int64_t)row.size);
		plan_add_cell(strings, shares < 0 ? "" : table->rows[row.shares].id);
		row.cells = plan_finish_cells(strings);
		row_of[i] = (int)table->count;
		plan_add_row(table, &row);
	}
	free(row_of);
}

void plan_read_json(struct plan_table *table, const char *text,
		    const struct plan_selection *selection)
{
	struct reader reader = { .table = table };
	json_error_t error;
	json_t *root;
	int instances;

	if (strlen(text) > MAX_JSON)
		plan_die(table->source, 0, "the schedule is larger than the limit of 256 MiB");
	root = json_loads(text, JSON_REJECT_DUPLICATES, &error);
	if (!root)
		plan_die(table->source, error.line > 0 ? error.line : 0, "bad JSON: %s",
			 json_error_code(&error) == json_error_null_character ?
				 "a string holds a NUL character; remove it" :
				 error.text);
	reader.schedule = gm_need(gpumem_plan_schedule_new());
	reader.value_numbers = gm_need(json_object());
	reader.body_numbers = gm_need(json_object());

	begin(&reader, "the schedule", NULL);
	check_keys(&reader, root,
		   LIST("buffers", "parameters", "constants", "outputs", "operations", "bodies"));
	read_values(&reader, root, selection);
	read_bodies(&reader, root);
	instances = gpumem_plan_add_schedule(table->plan, reader.schedule);
	if (instances < 0)
		plan_die(table->source, 0, "%s", gpumem_plan_error(table->plan));
	add_rows(&reader, instances);

	json_decref(reader.body_numbers);
	json_decref(reader.value_numbers);
	gpumem_plan_schedule_free(reader.schedule);
	free(reader.values);
	json_decref(root);
}
