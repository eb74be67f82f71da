/* Writes pickles, and the zips of torch.save. Running out of memory is left in the buffer. */
#pragma once

#include "base/buf.h"
#include "parse/pickle_opcodes.h"

/* An opcode, and an operand of `size` bytes. */
void emit(struct buf *out, enum opcode opcode, uint64_t operand, size_t size);
void emit_op(struct buf *out, enum opcode opcode);
void emit_counted(struct buf *out, enum opcode opcode, const void *data, size_t len);
void emit_string(struct buf *out, const char *text);
void emit_global(struct buf *out, const char *module, const char *name);
void emit_int(struct buf *out, int64_t number);
void emit_float(struct buf *out, double number);
/* The value of JSON as Python writes it, with NaN and Infinity. False if it is none. */
bool emit_json(struct buf *out, const char *text, size_t len);

/* A zip of under 4 GiB whose members are stored. Zero is a new one. */
struct zip_draft {
	struct buf directory;
	uint64_t size;
	unsigned members;
};

/* Without `data`, the caller puts that many bytes next, and they have no CRC, as PyTorch allows. */
void zip_emit_member(struct zip_draft *zip, struct buf *out, const char *name, const void *data,
		     size_t len);
/* Appends the directory, and frees the draft. */
void zip_emit_end(struct zip_draft *zip, struct buf *out);
