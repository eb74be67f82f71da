#include "parse/pickle_heap.h"

#include "parse/pickle_opcodes.h"

/* In a container's header: its room is the next power of two, and not just its count. */
#define HAS_SPARE_ROOM 16U

#define MAX_HEAP_WORDS ((size_t)1 << 30)

/* What calling a global makes. It is the count in the global's header. */
enum maker {
	MAKES_OBJECT,
	MAKES_TUPLE,
	MAKES_DICT,
	MAKES_EMPTY_DICT,
	MAKES_SAME_DICT,
	MAKES_SET,
	MAKES_BYTES
};

bool heap_init(struct pickle_heap *heap, struct pickle *pickle, uint64_t pickle_size)
{
	/* No opcode needs more than a few words, unless it copies something over and over. */
	*heap = (struct pickle_heap){ .pickle = pickle,
				      .limit = MIN(8 * pickle_size + 1024, MAX_HEAP_WORDS) };
	if (!heap_grow(heap, 1))
		return false;
	heap_new(heap, PICKLE_ABSENT, 0, 0);
	heap_new(heap, PICKLE_NONE, 0, 0);
	heap_new(heap, PICKLE_BOOL, false, 0);
	heap_new(heap, PICKLE_BOOL, true, 0);
	heap_new(heap, PICKLE_TUPLE, 0, 0);
	return true;
}

bool heap_grow(struct pickle_heap *heap, size_t words)
{
	size_t capacity = MIN(MAX(2 * heap->capacity, heap->used + words + 250), heap->limit);
	uint32_t *larger;

	if (words > heap->limit - heap->used) {
		heap->fault = EFBIG;
		return false;
	}
	larger = reallocarray(heap->pickle->heap, capacity, sizeof(*larger));
	if (!larger) {
		heap->fault = ENOMEM;
		return false;
	}
	heap->pickle->heap = larger;
	heap->capacity = capacity;
	return true;
}

pickle_ref heap_text(struct pickle_heap *heap, enum pickle_type type, size_t len)
{
	pickle_ref ref = heap_new(heap, type, len, len / sizeof(uint32_t) + 1);

	if (ref)
		heap_body(heap, ref)[len / sizeof(uint32_t)] = 0;
	return ref;
}

static size_t power_of_two_for(size_t count)
{
	return count < 2 ? count : (size_t)1 << (64 - __builtin_clzll(count - 1));
}

pickle_ref heap_append(struct pickle_heap *heap, pickle_ref container, const pickle_ref *items,
		       size_t count)
{
	uint32_t header = heap->pickle->heap[container / 2], at = *heap_body(heap, container);
	size_t old = header >> PICKLE_COUNT_SHIFT, total = old + count;

	if (total >> (32 - PICKLE_COUNT_SHIFT)) {
		heap->fault = EFBIG;
		return 0;
	}
	if (total > (header & HAS_SPARE_ROOM ? power_of_two_for(old) : old)) {
		/* Most containers are filled once, so the first block is exact. */
		size_t room = old ? power_of_two_for(total) : total;

		if (room > heap->capacity - heap->used && !heap_grow(heap, room))
			return 0;
		if (old) {
			memcpy(heap->pickle->heap + heap->used, heap->pickle->heap + at,
			       old * sizeof(*items));
			header |= HAS_SPARE_ROOM;
		}
		*heap_body(heap, container) = at = (uint32_t)heap->used;
		heap->used += room;
	}
	for (size_t i = 0; i < count; i++)
		heap->pickle->heap[at + old + i] = items[i];
	heap->pickle->heap[container / 2] = header + ((uint32_t)count << PICKLE_COUNT_SHIFT);
	return container;
}

static enum maker maker_named(const char *name)
{
	static const struct {
		const char *name;
		enum maker maker;
	} makers[] = {
		{ "torch.Size", MAKES_TUPLE },
		{ "collections.OrderedDict", MAKES_DICT },
		{ "collections.defaultdict", MAKES_EMPTY_DICT },
		{ "collections.Counter", MAKES_SAME_DICT },
		{ "builtins.set", MAKES_SET },
		{ "__builtin__.set", MAKES_SET },
		{ "_codecs.encode", MAKES_BYTES },
	};

	for (size_t i = 0; i < COUNT_OF(makers); i++)
		if (!strcmp(name, makers[i].name))
			return makers[i].maker;
	return MAKES_OBJECT;
}

pickle_ref heap_global(struct pickle_heap *heap, pickle_ref module, pickle_ref name)
{
	size_t module_len = MIN(pickle_count(heap->pickle, module), MAX_GLOBAL_PART);
	size_t name_len = MIN(pickle_count(heap->pickle, name), MAX_GLOBAL_PART);
	pickle_ref joined = heap_text(heap, PICKLE_STRING, module_len + 1 + name_len);
	char *text = (char *)heap_body(heap, joined);

	if (!joined)
		return 0;
	memcpy(text, heap_body(heap, module), module_len);
	text[module_len] = '.';
	memcpy(text + module_len + 1, heap_body(heap, name), name_len);
	return heap_copy(heap, PICKLE_GLOBAL, maker_named(text), (pickle_ref[]){ joined, module },
			 2 * sizeof(joined));
}

/* A set from a list, or a dict from a list of pairs, as Python 2 spells an OrderedDict. */
static pickle_ref collect(struct pickle_heap *heap, enum pickle_type type, pickle_ref list)
{
	const struct pickle *pickle = heap->pickle;
	pickle_ref made = heap_container(heap, type);

	for (size_t i = 0; made && i < pickle_items(pickle, list).count; i++) {
		pickle_ref item = pickle_item(pickle, list, i);
		pickle_ref pair[] = { pickle_item(pickle, item, 0), pickle_item(pickle, item, 1) };

		made = type == PICKLE_SET ? heap_append(heap, made, &item, 1) :
					    heap_append(heap, made, pair, 2);
	}
	return made;
}

/* Protocol 2 spells bytes as the UTF-8 of their Latin-1 reading. */
static pickle_ref latin1_bytes(struct pickle_heap *heap, pickle_ref string)
{
	size_t len = pickle_count(heap->pickle, string), count = 0;
	pickle_ref bytes = heap_text(heap, PICKLE_BYTES, len);
	const uint8_t *from = (const uint8_t *)heap_body(heap, string);
	uint8_t *to = (uint8_t *)heap_body(heap, bytes);

	if (!bytes)
		return 0;
	for (size_t i = 0; i < len; i += from[i] < 0x80 ? 1 : 2)
		to[count++] =
			from[i] < 0x80 ? from[i] : (uint8_t)(from[i] << 6 | (from[i + 1] & 0x3f));
	to[count] = 0;
	heap->pickle->heap[bytes / 2] = (uint32_t)count << PICKLE_COUNT_SHIFT | PICKLE_BYTES;
	return bytes;
}

/* Marks the tuple itself, which only this call uses, unless it is the empty one that all share. */
static pickle_ref as_size(struct pickle_heap *heap, pickle_ref tuple)
{
	if (tuple == PICKLE_REF_EMPTY_TUPLE)
		tuple = heap_new(heap, PICKLE_TUPLE, 0, 0);
	if (tuple)
		heap->pickle->heap[tuple / 2] |= PICKLE_IS_SIZE;
	return tuple;
}

/* Records that calling `callable` makes the dict, before its items are set. */
static pickle_ref with_origin(struct pickle_heap *heap, pickle_ref dict, pickle_ref callable,
			      pickle_ref args)
{
	pickle_ref parts[PICKLE_PARTS] = { callable, args, 0, dict };
	pickle_ref origin =
		dict ? heap_copy(heap, PICKLE_OBJECT, OP_REDUCE, parts, sizeof(parts)) : 0;

	if (!origin)
		return 0;
	heap_body(heap, dict)[1] = origin;
	return dict;
}

pickle_ref heap_call(struct pickle_heap *heap, pickle_ref callable, pickle_ref args, uint8_t opcode)
{
	const struct pickle *pickle = heap->pickle;
	pickle_ref parts[PICKLE_PARTS] = { callable, args }, first = pickle_item(pickle, args, 0);
	enum maker maker = pickle_type(pickle, callable) == PICKLE_GLOBAL ?
				   pickle_count(pickle, callable) :
				   MAKES_OBJECT;

	if (maker == MAKES_TUPLE && pickle_type(pickle, first) == PICKLE_TUPLE)
		return as_size(heap, first);
	if (maker == MAKES_SAME_DICT && pickle_type(pickle, first) == PICKLE_DICT)
		return with_origin(heap, first, callable, PICKLE_REF_EMPTY_TUPLE);
	if (maker == MAKES_DICT)
		return with_origin(heap, collect(heap, PICKLE_DICT, first), callable,
				   PICKLE_REF_EMPTY_TUPLE);
	if (maker == MAKES_EMPTY_DICT)
		return with_origin(heap, heap_container(heap, PICKLE_DICT), callable, args);
	if (maker == MAKES_SET)
		return collect(heap, PICKLE_SET, first);
	if (maker == MAKES_BYTES && pickle_string(pickle, first) &&
	    pickle_string_is(pickle, pickle_item(pickle, args, 1), "latin1"))
		return latin1_bytes(heap, first);
	return heap_copy(heap, PICKLE_OBJECT, opcode, parts, sizeof(parts));
}
