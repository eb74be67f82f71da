/* The pickle machine, for protocols 2 to 5. It reads its input a window at a time. */
#include "parse/pickle.h"

#include <endian.h>

#include "parse/pickle_heap.h"
#include "parse/pickle_opcodes.h"

#define WINDOW_SIZE (64 * KIB)
#define MAX_LINE 1024

/* The bytes of the little-endian number that follows an opcode. */
static const uint8_t operand_sizes[256] = {
	[OP_PROTO] = 1,		  [OP_FRAME] = 8,	[OP_BININT1] = 1,
	[OP_BININT2] = 2,	  [OP_BININT] = 4,	[OP_BINFLOAT] = 8,
	[OP_LONG1] = 1,		  [OP_LONG4] = 4,	[OP_BINGET] = 1,
	[OP_LONG_BINGET] = 4,	  [OP_BINPUT] = 1,	[OP_LONG_BINPUT] = 4,
	[OP_SHORT_BINSTRING] = 1, [OP_BINSTRING] = 4,	[OP_SHORT_BINUNICODE] = 1,
	[OP_BINUNICODE] = 4,	  [OP_BINUNICODE8] = 8, [OP_SHORT_BINBYTES] = 1,
	[OP_BINBYTES] = 4,	  [OP_BINBYTES8] = 8,	[OP_BYTEARRAY8] = 8,
};

struct refs {
	pickle_ref *items;
	size_t count, capacity;
};

struct machine {
	struct pickle *pickle;
	struct pickle_heap heap;
	struct refs stack, marks, memo;
	size_t floor; /* the stack's height at the last mark */

	const struct source *source;
	uint64_t begin, next, end; /* in the source; `next` follows the window */
	uint8_t *window;	   /* with room for an operand to be read past its end */
	const uint8_t *at, *filled;
	struct ckptfs_error *err;
};

static void machine_free(struct machine *vm)
{
	free(vm->stack.items);
	free(vm->marks.items);
	free(vm->memo.items);
	free(vm->window);
}

static size_t buffered(const struct machine *vm)
{
	return (size_t)(vm->filled - vm->at);
}

static uint64_t consumed(const struct machine *vm)
{
	return vm->next - buffered(vm) - vm->begin;
}

__attribute__((cold)) static void describe_damage(const struct machine *vm, const char *why)
{
	error_format(vm->err, EBADMSG, "%s: bad pickle at byte %" PRIu64 ": %s", vm->source->name,
		     consumed(vm), why);
}

static inline int damaged(const struct machine *vm, const char *why)
{
	describe_damage(vm, why);
	return -EBADMSG;
}

__attribute__((cold)) static int heap_failed(const struct machine *vm)
{
	if (vm->heap.fault == ENOMEM)
		return error_no_memory(vm->err);
	return error_set(vm->err, EFBIG, "%s: its pickle expands past the limit", vm->source->name);
}

/* Fills the window, which must then hold `needed` bytes. */
static int refill(struct machine *vm, size_t needed)
{
	size_t kept = buffered(vm), len = MIN(WINDOW_SIZE - kept, vm->end - vm->next);

	if (kept + len < needed)
		return damaged(vm, "truncated");
	memmove(vm->window, vm->at, kept);
	TRY(source_read(vm->source, vm->window + kept, len, vm->next, vm->err));
	vm->next += len;
	vm->at = vm->window;
	vm->filled = vm->window + kept + len;
	return 0;
}

static inline int need(struct machine *vm, size_t len)
{
	return buffered(vm) >= len ? 0 : refill(vm, len);
}

static int grow(const struct machine *vm, struct refs *refs)
{
	size_t capacity = MAX(2 * refs->capacity, 64);
	pickle_ref *items = reallocarray(refs->items, capacity, sizeof(*items));

	if (!items)
		return error_no_memory(vm->err);
	refs->items = items;
	refs->capacity = capacity;
	return 0;
}

static inline int append(const struct machine *vm, struct refs *refs, pickle_ref ref)
{
	if (refs->count == refs->capacity)
		TRY(grow(vm, refs));
	refs->items[refs->count++] = ref;
	return 0;
}

/* Takes what a heap function gave. */
static inline int push(struct machine *vm, pickle_ref ref)
{
	return ref ? append(vm, &vm->stack, ref) : heap_failed(vm);
}

/* The popped references stay in place until the next push. */
static inline int pop(struct machine *vm, size_t count, const pickle_ref **items)
{
	if (vm->stack.count - vm->floor < count)
		return damaged(vm, "the stack is empty");
	vm->stack.count -= count;
	*items = vm->stack.items + vm->stack.count;
	return 0;
}

static inline int top(struct machine *vm, pickle_ref *ref)
{
	if (vm->stack.count == vm->floor)
		return damaged(vm, "the stack is empty");
	*ref = vm->stack.items[vm->stack.count - 1];
	return 0;
}

/* Drops the last mark, and tells how many references lie above it. */
static inline int unmark(struct machine *vm, size_t *count)
{
	if (!vm->marks.count)
		return damaged(vm, "no mark");
	*count = vm->stack.count - vm->floor;
	vm->floor = vm->marks.items[--vm->marks.count];
	return 0;
}

static int push_text(struct machine *vm, enum pickle_type type, uint64_t len)
{
	size_t near = MIN(len, buffered(vm));
	bool is_kept = len <= MAX_PICKLE_STRING;
	pickle_ref ref;

	if (len - near > vm->end - vm->next)
		return damaged(vm, "truncated");
	ref = is_kept ? heap_text(&vm->heap, type, len) :
			heap_copy(&vm->heap, PICKLE_SKIPPED, 0, &len, sizeof(len));
	if (ref && is_kept) {
		char *text = (char *)heap_body(&vm->heap, ref);

		memcpy(text, vm->at, near);
		if (len > near)
			TRY(source_read(vm->source, text + near, len - near, vm->next, vm->err));
	}
	vm->at += near;
	vm->next += len - near;
	return push(vm, ref);
}

static int push_long(struct machine *vm, uint64_t len)
{
	uint64_t value;

	if (len > sizeof(value))
		return push_text(vm, PICKLE_BIG_INT, len);
	TRY(need(vm, len));
	value = len && vm->at[len - 1] & 0x80 ? UINT64_MAX : 0;
	memcpy(&value, vm->at, len);
	vm->at += len;
	return push(vm, heap_int(&vm->heap, (int64_t)le64toh(value)));
}

static int push_line(struct machine *vm)
{
	const uint8_t *newline;

	if (buffered(vm) < MAX_LINE && vm->next < vm->end)
		TRY(refill(vm, 0));
	newline = memchr(vm->at, '\n', MIN(buffered(vm), MAX_LINE));
	if (!newline)
		return damaged(vm, "a global's name does not end");
	TRY(push_text(vm, PICKLE_STRING, (uint64_t)(newline - vm->at)));
	vm->at++;
	return 0;
}

static int make_global(struct machine *vm)
{
	const pickle_ref *names;

	TRY(pop(vm, 2, &names));
	if (!pickle_string(vm->pickle, names[0]) || !pickle_string(vm->pickle, names[1]))
		return damaged(vm, "a global's name is no string");
	return push(vm, heap_global(&vm->heap, names[0], names[1]));
}

static inline int make_tuple(struct machine *vm, size_t count)
{
	const pickle_ref *items;

	TRY(pop(vm, count, &items));
	return push(vm, heap_copy(&vm->heap, PICKLE_TUPLE, count, items, count * sizeof(*items)));
}

static int make_frozenset(struct machine *vm, size_t count)
{
	pickle_ref set = heap_container(&vm->heap, PICKLE_SET);
	const pickle_ref *items;

	TRY(pop(vm, count, &items));
	return push(vm, set ? heap_append(&vm->heap, set, items, count) : 0);
}

static inline int call(struct machine *vm, enum opcode opcode)
{
	const pickle_ref *items;

	TRY(pop(vm, 2, &items));
	return push(vm, heap_call(&vm->heap, items[0], items[1], opcode));
}

static int push_word(struct machine *vm, const char *word)
{
	pickle_ref ref = heap_text(&vm->heap, PICKLE_STRING, strlen(word));

	if (ref)
		memcpy(heap_body(&vm->heap, ref), word, strlen(word));
	return push(vm, ref);
}

/* Gives the top of the stack to a built-in type, as the protocols without its opcode do. */
static int wrap(struct machine *vm, const char *type)
{
	const pickle_ref *items;

	TRY(make_tuple(vm, 1) ?: push_word(vm, "builtins") ?: push_word(vm, type));
	TRY(make_global(vm));
	TRY(pop(vm, 2, &items));
	return push(vm, heap_call(&vm->heap, items[1], items[0], OP_REDUCE));
}

static int make_persistent(struct machine *vm)
{
	pickle_ref *noted = ARRAY_PUSH(&vm->pickle->persistent_ids);
	const pickle_ref *id;

	if (!noted)
		return error_no_memory(vm->err);
	TRY(pop(vm, 1, &id));
	*noted = *id;
	return push(vm, heap_copy(&vm->heap, PICKLE_PERSISTENT, 0, id, sizeof(*id)));
}

/* Moves references into the container below them. An object of any class may be a container. */
static inline int fill(struct machine *vm, enum pickle_type type, size_t count)
{
	const pickle_ref *items;
	pickle_ref target, content;

	TRY(pop(vm, count, &items));
	TRY(top(vm, &target));
	if (pickle_type(vm->pickle, target) == PICKLE_OBJECT) {
		content = pickle_part(vm->pickle, target, PICKLE_CONTENT);
		content = content ? content : heap_container(&vm->heap, type);
		if (!content)
			return heap_failed(vm);
		target = heap_body(&vm->heap, target)[PICKLE_CONTENT] = content;
	}
	if (pickle_type(vm->pickle, target) != type || (type == PICKLE_DICT && count % 2))
		return damaged(vm, "items do not suit their container");
	return heap_append(&vm->heap, target, items, count) ? 0 : heap_failed(vm);
}

/* The state of plain data, such as the _metadata of a module's OrderedDict, is no entry of it. */
static inline int build(struct machine *vm)
{
	const pickle_ref *state;
	pickle_ref target;

	TRY(pop(vm, 1, &state));
	TRY(top(vm, &target));
	target = pickle_origin(vm->pickle, target) ?: target;
	if (pickle_type(vm->pickle, target) == PICKLE_OBJECT)
		heap_body(&vm->heap, target)[PICKLE_STATE] = *state;
	return 0;
}

static inline int memo_put(struct machine *vm, uint64_t index)
{
	pickle_ref ref;

	TRY(top(vm, &ref));
	if (index > vm->memo.count && index > consumed(vm))
		return damaged(vm, "a memo index is out of range");
	while (vm->memo.count <= index)
		TRY(append(vm, &vm->memo, 0));
	vm->memo.items[index] = ref;
	return 0;
}

static inline int memo_get(struct machine *vm, uint64_t index)
{
	if (index >= vm->memo.count || !vm->memo.items[index])
		return damaged(vm, "a memo entry is missing");
	return push(vm, vm->memo.items[index]);
}

/* The opcodes that take all that lies above the last mark. */
static inline int run_marked(struct machine *vm, enum opcode opcode)
{
	const pickle_ref *dropped;
	size_t count;

	TRY(unmark(vm, &count));
	switch (opcode) {
	case OP_SETITEMS:
		return fill(vm, PICKLE_DICT, count);
	case OP_APPENDS:
		return fill(vm, PICKLE_LIST, count);
	case OP_ADDITEMS:
		return fill(vm, PICKLE_SET, count);
	case OP_TUPLE:
		return make_tuple(vm, count);
	case OP_FROZENSET:
		return make_frozenset(vm, count) ?: wrap(vm, "frozenset");
	default:
		return pop(vm, count, &dropped);
	}
}

/* 1 once the pickle has ended. */
static inline int run(struct machine *vm, enum opcode opcode, uint64_t operand)
{
	const pickle_ref *dropped;

	switch (opcode) {
	case OP_PROTO:
		vm->pickle->protocol = (uint8_t)operand;
		return 0;
	case OP_FRAME:
		return 0;
	case OP_STOP:
		return top(vm, &vm->pickle->root) ?: 1;
	case OP_MARK:
		TRY(append(vm, &vm->marks, (pickle_ref)vm->floor));
		vm->floor = vm->stack.count;
		return 0;
	case OP_POP:
		TRY(pop(vm, 1, &dropped));
		vm->pickle->drops_calls |= pickle_type(vm->pickle, *dropped) == PICKLE_OBJECT;
		return 0;
	case OP_NONE:
		return push(vm, PICKLE_REF_NONE);
	case OP_NEWTRUE:
		return push(vm, PICKLE_REF_TRUE);
	case OP_NEWFALSE:
		return push(vm, PICKLE_REF_FALSE);
	case OP_BININT1:
	case OP_BININT2:
	case OP_BININT:
		return push(vm, heap_int(&vm->heap, (int32_t)operand));
	case OP_LONG1:
	case OP_LONG4:
		return push_long(vm, operand);
	case OP_BINFLOAT:
		operand = __builtin_bswap64(operand);
		return push(vm, heap_copy(&vm->heap, PICKLE_FLOAT, 0, &operand, sizeof(operand)));
	case OP_SHORT_BINUNICODE:
	case OP_BINUNICODE:
	case OP_BINUNICODE8:
	case OP_SHORT_BINSTRING:
	case OP_BINSTRING:
		return push_text(vm, PICKLE_STRING, operand);
	case OP_SHORT_BINBYTES:
	case OP_BINBYTES:
	case OP_BINBYTES8:
		return push_text(vm, PICKLE_BYTES, operand);
	case OP_BYTEARRAY8:
		return push_text(vm, PICKLE_BYTES, operand) ?: wrap(vm, "bytearray");
	case OP_EMPTY_TUPLE:
		return push(vm, PICKLE_REF_EMPTY_TUPLE);
	case OP_TUPLE1:
		return make_tuple(vm, 1);
	case OP_TUPLE2:
		return make_tuple(vm, 2);
	case OP_TUPLE3:
		return make_tuple(vm, 3);
	case OP_EMPTY_LIST:
		return push(vm, heap_container(&vm->heap, PICKLE_LIST));
	case OP_EMPTY_SET:
		return push(vm, heap_container(&vm->heap, PICKLE_SET));
	case OP_EMPTY_DICT:
		return push(vm, heap_container(&vm->heap, PICKLE_DICT));
	case OP_APPEND:
		return fill(vm, PICKLE_LIST, 1);
	case OP_SETITEM:
		return fill(vm, PICKLE_DICT, 2);
	case OP_SETITEMS:
	case OP_APPENDS:
	case OP_ADDITEMS:
	case OP_TUPLE:
	case OP_FROZENSET:
	case OP_POP_MARK:
		return run_marked(vm, opcode);
	case OP_GLOBAL:
		return push_line(vm) ?: push_line(vm) ?: make_global(vm);
	case OP_STACK_GLOBAL:
		return make_global(vm);
	case OP_REDUCE:
	case OP_NEWOBJ:
		return call(vm, opcode);
	case OP_NEWOBJ_EX:
		return make_tuple(vm, 2) ?: call(vm, opcode);
	case OP_BUILD:
		return build(vm);
	case OP_BINPERSID:
		return make_persistent(vm);
	case OP_MEMOIZE:
		return memo_put(vm, vm->memo.count);
	case OP_BINPUT:
	case OP_LONG_BINPUT:
		return memo_put(vm, operand);
	case OP_BINGET:
	case OP_LONG_BINGET:
		return memo_get(vm, operand);
	default:
		return damaged(vm, "an opcode that protocols 2 to 5 do not use");
	}
}

static inline int step(struct machine *vm)
{
	enum opcode opcode;
	uint64_t operand = 0;
	unsigned size;

	TRY(need(vm, 1));
	opcode = *vm->at++;
	size = operand_sizes[opcode];
	if (size) {
		TRY(need(vm, size));
		memcpy(&operand, vm->at, sizeof(operand));
		operand = le64toh(operand) & UINT64_MAX >> (64 - 8 * size);
		vm->at += size;
	}
	return run(vm, opcode, operand);
}

int pickle_read(struct pickle *pickle, const struct source *source, uint64_t offset, uint64_t limit,
		struct ckptfs_error *err)
{
	CLEANUP(machine_free)
	struct machine vm = {
		.pickle = pickle, .source = source, .begin = offset, .next = offset, .err = err
	};
	int rc;

	if (limit > MAX_PICKLE_SIZE)
		return error_set(err, EFBIG, "%s: its pickle is past the limit of 2 GiB",
				 source->name);
	vm.end = offset + limit;
	vm.at = vm.filled = vm.window = calloc(1, MIN(limit, WINDOW_SIZE) + sizeof(uint64_t));
	if (!vm.window || !heap_init(&vm.heap, pickle, limit))
		return error_no_memory(err);
	TRY(grow(&vm, &vm.stack));
	do
		rc = step(&vm);
	while (!rc);
	pickle->size = consumed(&vm);
	pickle->heap_words = vm.heap.used;
	return MIN(rc, 0);
}

void pickle_free(struct pickle *pickle)
{
	free(pickle->heap);
	free(pickle->persistent_ids.items);
	*pickle = (struct pickle){ 0 };
}
