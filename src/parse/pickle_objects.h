/*
 * What a pickle holds. Objects are 32-bit references into one heap, since DCP's metadata has some
 * sixteen of them for each chunk.
 */
#pragma once

#include "base/util.h"

#define MAX_PICKLE_SIZE (2 * GIB)
#define MAX_PICKLE_STRING (64 * MIB) /* the content of a longer one is skipped */
#define MAX_PICKLE_DEPTH 100
#define MAX_PICKLE_FIELDS 64
#define MAX_GLOBAL_PART 500 /* a longer module or name is cut */

/* Odd: an integer, shifted left. Even: twice the position of a header in the heap. 0: absent. */
typedef uint32_t pickle_ref;

enum pickle_type {
	/* After the header, whose count is: */
	PICKLE_ABSENT,
	PICKLE_NONE,
	PICKLE_BOOL,	   /* the value */
	PICKLE_INT,	   /* 8 bytes */
	PICKLE_FLOAT,	   /* 8 bytes */
	PICKLE_SKIPPED,	   /* 8 bytes: the length of a string that is too long */
	PICKLE_BIG_INT,	   /* `count` bytes, little-endian, and a NUL */
	PICKLE_STRING,	   /* `count` bytes and a NUL */
	PICKLE_BYTES,	   /* the same */
	PICKLE_TUPLE,	   /* `count` references; with PICKLE_IS_SIZE, a torch.Size */
	PICKLE_LIST,	   /* the position of `count` references, and pickle_origin() */
	PICKLE_SET,	   /* the same */
	PICKLE_DICT,	   /* the same, keys and values in turn; OrderedDict and defaultdict too */
	PICKLE_GLOBAL,	   /* two strings: "module.name" and the module */
	PICKLE_OBJECT,	   /* each enum pickle_part; `count` is the opcode that made it */
	PICKLE_PERSISTENT, /* its id */
};

enum pickle_part { PICKLE_CLASS, PICKLE_ARGS, PICKLE_STATE, PICKLE_CONTENT, PICKLE_PARTS };

#define PICKLE_TYPE_MASK 15U
#define PICKLE_IS_SIZE 16U
#define PICKLE_COUNT_SHIFT 5

struct pickle {
	uint32_t *heap;
	size_t heap_words;
	pickle_ref root;
	uint8_t protocol;
	bool drops_calls; /* it calls something only for its effect, which no object here shows */
	uint64_t size;	  /* of the pickle in its source */
	ARRAY(pickle_ref) persistent_ids;
};

/* The accessors take any reference, and give nothing for one of the wrong type. */

static inline enum pickle_type pickle_type(const struct pickle *pickle, pickle_ref ref)
{
	return ref & 1 ? PICKLE_INT : pickle->heap[ref / 2] & PICKLE_TYPE_MASK;
}

static inline uint32_t pickle_count(const struct pickle *pickle, pickle_ref ref)
{
	return ref & 1 ? 0 : pickle->heap[ref / 2] >> PICKLE_COUNT_SHIFT;
}

static inline const uint32_t *pickle_body(const struct pickle *pickle, pickle_ref ref)
{
	return pickle->heap + ref / 2 + 1;
}

struct pickle_items {
	const pickle_ref *at;
	size_t count;
};

/* Of a tuple, list or set. */
static inline struct pickle_items pickle_items(const struct pickle *pickle, pickle_ref ref)
{
	enum pickle_type type = pickle_type(pickle, ref);

	if (type == PICKLE_TUPLE)
		return (struct pickle_items){ pickle_body(pickle, ref), pickle_count(pickle, ref) };
	if (type != PICKLE_LIST && type != PICKLE_SET)
		return (struct pickle_items){ pickle->heap, 0 };
	return (struct pickle_items){ pickle->heap + *pickle_body(pickle, ref),
				      pickle_count(pickle, ref) };
}

/* A dict's keys and values in turn. */
static inline struct pickle_items pickle_pairs(const struct pickle *pickle, pickle_ref ref)
{
	if (pickle_type(pickle, ref) != PICKLE_DICT)
		return (struct pickle_items){ pickle->heap, 0 };
	return (struct pickle_items){ pickle->heap + *pickle_body(pickle, ref),
				      pickle_count(pickle, ref) };
}

static inline pickle_ref pickle_item(const struct pickle *pickle, pickle_ref ref, size_t index)
{
	struct pickle_items items = pickle_items(pickle, ref);

	return index < items.count ? items.at[index] : 0;
}

static inline pickle_ref pickle_part(const struct pickle *pickle, pickle_ref ref,
				     enum pickle_part part)
{
	return pickle_type(pickle, ref) == PICKLE_OBJECT ? pickle_body(pickle, ref)[part] : 0;
}

/* For a dict of a class such as OrderedDict: the object that it stands for. */
static inline pickle_ref pickle_origin(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_type(pickle, ref) == PICKLE_DICT ? pickle_body(pickle, ref)[1] : 0;
}

/* pickle_count() gives its length. */
static inline const char *pickle_string(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_type(pickle, ref) == PICKLE_STRING ? (const char *)pickle_body(pickle, ref) :
							   NULL;
}

static inline bool pickle_string_is(const struct pickle *pickle, pickle_ref ref, const char *text)
{
	return pickle_string(pickle, ref) && pickle_count(pickle, ref) == strlen(text) &&
	       !memcmp(pickle_body(pickle, ref), text, strlen(text));
}

static inline bool pickle_int(const struct pickle *pickle, pickle_ref ref, int64_t *out)
{
	if (ref & 1)
		*out = (int32_t)ref >> 1;
	else if (pickle_type(pickle, ref) == PICKLE_INT)
		memcpy(out, pickle_body(pickle, ref), sizeof(*out));
	else
		return false;
	return true;
}

static inline bool pickle_is_true(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_type(pickle, ref) == PICKLE_BOOL && pickle_count(pickle, ref);
}

/* Whether there is a value other than None. */
static inline bool pickle_is_given(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_type(pickle, ref) > PICKLE_NONE;
}

/* An object's attribute, or the value for a key among the first of a dict. */
__attribute__((always_inline)) static inline pickle_ref
pickle_field(const struct pickle *pickle, pickle_ref ref, const char *key)
{
	struct pickle_items pairs;

	if (pickle_type(pickle, ref) == PICKLE_OBJECT)
		ref = pickle_part(pickle, ref, PICKLE_STATE);
	if (pickle_type(pickle, ref) == PICKLE_TUPLE) /* a class with slots: (None, slots) */
		ref = pickle_item(pickle, ref, 1);
	pairs = pickle_pairs(pickle, ref);
	for (size_t i = 0; i < MIN(pairs.count, (size_t)2 * MAX_PICKLE_FIELDS); i += 2)
		if (pickle_string_is(pickle, pairs.at[i], key))
			return pairs.at[i + 1];
	return 0;
}

/* "module.name", or "" if it is no global. */
static inline const char *pickle_global(const struct pickle *pickle, pickle_ref ref)
{
	if (pickle_type(pickle, ref) != PICKLE_GLOBAL)
		return "";
	return (const char *)pickle_body(pickle, *pickle_body(pickle, ref));
}

/* The name of the class or function that builds an object, or "". */
static inline const char *pickle_class(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_global(pickle, pickle_part(pickle, ref, PICKLE_CLASS));
}

/* The same without its module, which PyTorch's releases keep moving. */
static inline const char *pickle_short_class(const struct pickle *pickle, pickle_ref ref)
{
	const char *name = pickle_class(pickle, ref), *dot = strrchr(name, '.');

	return dot ? dot + 1 : name;
}
