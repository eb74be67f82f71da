#include "analyze/trainer.h"

#include "format/folder.h"
#include "format/model/loader.h"
#include "format/torch/file.h"
#include "parse/json.h"

#define STATE "trainer_state.json"
#define ARGUMENTS "training_args.bin"
#define DEEPSPEED "global_step*"

static size_t count_of(const struct listing *folder, const char *glob)
{
	size_t count = 0;

	for (size_t i = 0; i < folder->names.count; i++)
		count += glob_matches(glob, folder->names.items[i]);
	return count;
}

static int lack(const struct listing *folder, bool is_there, const char *what,
		struct string_list *gaps, struct ckptfs_error *err)
{
	struct ckptfs_error text;

	error_format(&text, EBADMSG, "%s: this Trainer step lacks %s", folder->path, what);
	return is_there ? 0 : names_add(gaps, text.message, err);
}

/* What the pickled TrainingArguments say. It stays zero if they cannot be read. */
struct arguments {
	bool is_file, saves_all;
	int64_t processes;
};

static void read_arguments(const char *path, struct arguments *out)
{
	CLEANUP(torch_file_free) struct torch_file archive = { 0 };
	const struct pickle *pickle = &archive.pickle;
	CLEANUP(io_free) struct io io = { 0 };
	struct pickle_items fields;
	struct source source;
	struct file file;

	out->is_file = file_find(&file, path, &io, NULL) == 0;
	if (!out->is_file)
		return;
	source = source_of_file(&file, &io);
	if (torch_file_read(&archive, &source, NULL) < 0)
		return;
	fields = pickle_pairs(pickle, pickle_part(pickle, pickle->root, PICKLE_STATE));
	for (size_t i = 0; i < fields.count; i += 2) {
		if (pickle_string_is(pickle, fields.at[i], "save_only_model"))
			out->saves_all = !pickle_is_true(pickle, fields.at[i + 1]);
		if (pickle_string_is(pickle, fields.at[i], "distributed_state"))
			pickle_int(pickle, pickle_field(pickle, fields.at[i + 1], "num_processes"),
				   &out->processes);
	}
}

static int pass_over(void *arg, const struct json_string *string)
{
	(void)arg, (void)string;
	return 0;
}

static int check_state(const struct listing *folder, struct string_list *gaps,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	if (!listing_has(folder, STATE))
		return lack(folder, false, STATE, gaps, err);
	TRY(loader_read_file(folder, STATE, &text, err));
	return lack(folder,
		    !text.data || json_each_string((struct json_text){ text.data, text.len },
						   pass_over, NULL, NULL) >= 0,
		    "a whole " STATE, gaps, err);
}

/* DeepSpeed keeps the optimizer, and may keep the scheduler, in its own folder. */
static int check_resumable(const struct listing *folder, const struct arguments *arguments,
			   struct string_list *gaps, struct ckptfs_error *err)
{
	bool is_deepspeed = count_of(folder, DEEPSPEED) || listing_has(folder, "latest");
	size_t generators = count_of(folder, "rng_state*.pth");

	if (is_deepspeed) {
		TRY(lack(folder, count_of(folder, DEEPSPEED), "DeepSpeed's folder", gaps, err));
		TRY(lack(folder, listing_has(folder, "latest"), "DeepSpeed's latest", gaps, err));
	} else {
		TRY(lack(folder, count_of(folder, "*optimizer*"), "optimizer.pt", gaps, err));
		TRY(lack(folder, listing_has(folder, "scheduler.pt"), "scheduler.pt", gaps, err));
	}
	return lack(folder, generators && (int64_t)generators >= arguments->processes,
		    "rng_state.pth, or that of a rank", gaps, err);
}

int trainer_check(const struct listing *folder, struct string_list *gaps, struct ckptfs_error *err)
{
	bool resumes = listing_has(folder, "scheduler.pt") || count_of(folder, "rng_state*.pth");
	AUTO_FREE char *absolute = NULL, *path = NULL;
	struct arguments arguments = { 0 };
	bool is_named;

	if (!listing_has(folder, STATE) && !listing_has(folder, ARGUMENTS))
		return 0;
	TRY(path_absolute(folder->path, &absolute, err));
	path = path_join(folder->path, ARGUMENTS);
	if (!path)
		return error_no_memory(err);
	read_arguments(path, &arguments);
	is_named = glob_matches("checkpoint-[0-9]*", basename(absolute));
	/* A final model has these two as well, and a mount shows the arguments as a folder. */
	if (!(is_named || resumes) || !(listing_has(folder, STATE) || arguments.is_file))
		return 0;
	TRY(check_state(folder, gaps, err));
	TRY(lack(folder,
		 count_of(folder, "*model*") || count_of(folder, DEEPSPEED) ||
			 count_of(folder, "adapter_*") || count_of(folder, "*.safetensors"),
		 "the model's weights", gaps, err));
	return resumes || arguments.saves_all ? check_resumable(folder, &arguments, gaps, err) : 0;
}
