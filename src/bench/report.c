#include "bench/report.h"

#include "view/columns.h"

static const char *const limit_names[] = { "disk", "CPU", "PCIe" };

struct words {
	char text[96];
};

static struct words way_of(const struct speed *speed)
{
	static const struct {
		enum path path;
		const char *name;
	} names[] = {
		{ PATH_DIRECT, "direct" },     { PATH_BUFFERED, "buffered" },
		{ PATH_URING, "io_uring" },    { PATH_PREAD, "pread" },
		{ PATH_CUFILE, "cufile" },     { PATH_GDS, "gds" },
		{ PATH_UNPINNED, "unpinned" },
	};
	struct words way = { "" };
	char *end = way.text;

	for (size_t i = 0; i < COUNT_OF(names); i++)
		if (speed->paths & names[i].path)
			end += sprintf(end, "%s%s", end == way.text ? "" : " ", names[i].name);
	return way;
}

static struct words device_of(const struct target *target)
{
	struct words device = { "cpu" };

	if (target->device >= 0)
		sprintf(device.text, "cuda:%d", target->device);
	return device;
}

/* A mount reads cold files directly anyway, and with io=direct would ignore the page cache too. */
static struct words options_of(const struct engine_settings *settings)
{
	struct words options;
	int len = settings->io == IO_DIRECT ?
			  0 :
			  sprintf(options.text, "io=%s,", io_mode_names[settings->io]);

	sprintf(options.text + len, "block_size=%uK,queue_depth=%u,threads=%u",
		settings->request_size >> 10, settings->queue_depth, settings->threads);
	return options;
}

static struct words rate_of(double bytes_per_second)
{
	struct words rate;

	sprintf(rate.text, "%s/s", human_size((uint64_t)bytes_per_second).text);
	return rate;
}

static const char *operation_of(const struct result *result)
{
	return result->trial.operation == OPERATION_WRITE ? "write" : "read";
}

/* `target` is NULL for the total. */
static void add_row(struct columns *table, const struct result *result, const struct target *target,
		    const struct speed *speed)
{
	const struct engine_settings *settings = &result->trial.settings;

	columns_printf(table, "%s", operation_of(result));
	columns_printf(table, "%s", target ? target->path : "total");
	columns_printf(table, "%s", target ? device_of(target).text : "");
	columns_printf(table, "%s", io_mode_names[settings->io]);
	columns_printf(table, "%uK", settings->request_size >> 10);
	columns_printf(table, "%u", settings->queue_depth);
	columns_printf(table, "%u", settings->threads);
	columns_printf(table, "%s", result->trial.sequential ? "no" : "yes");
	columns_printf(table, "%s", rate_of(speed_of(speed)).text);
	columns_printf(table, "%s%s", way_of(speed).text,
		       speed->cached > speed->bytes / 2 ? ", from the page cache" : "");
	columns_end_row(table, target ? ROW_PLAIN : ROW_GOOD);
}

static void add_tuning(const struct tuning *tuning, struct buf *out)
{
	buf_printf(out, "\nStart: %s with %s\n", rate_of(tuning->start_speed).text,
		   options_of(&tuning->start).text);
	if (tuning->best_speed > tuning->start_speed)
		buf_printf(out, "Best:  %s, %.0f%% faster\n", rate_of(tuning->best_speed).text,
			   100 * (tuning->best_speed / tuning->start_speed - 1));
	else
		buf_puts(out, "Best:  nothing that was tried is clearly faster\n");
	buf_printf(out, "Limit: %s (", limit_names[tuning->limit]);
	for (int i = 0; i < LIMIT_COUNT && tuning->ceilings[i]; i++)
		buf_printf(out, "%s%s %s", i ? ", " : "", limit_names[i],
			   rate_of(tuning->ceilings[i]).text);
	buf_printf(out, ")\n\nMount with: -o %s\n", options_of(&tuning->best).text);
}

int report_text(const struct bench *bench, const struct tuning *tuning, unsigned look,
		struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(columns_free) struct columns table = { .align = "llllrrrlrl", .look = look };

	columns_heading(&table,
			"TEST\tPATH\tMEMORY\tIO\tBLOCK\tDEPTH\tTHREADS\tOVERLAP\tSPEED\tWAY");
	for (size_t i = 0; i < bench->results.count; i++) {
		const struct result *result = &bench->results.items[i];

		for (size_t j = 0; j < bench->count; j++)
			if (result->each[j].bytes)
				add_row(&table, result, &bench->targets[j], &result->each[j]);
		if (bench->count > 1)
			add_row(&table, result, NULL, &result->total);
	}
	TRY(columns_print(&table, out, err));
	if (bench->validate)
		buf_puts(out, "\nValidated: memory and files matched in every test.\n");
	if (tuning)
		add_tuning(tuning, out);
	return 0;
}

static void add_speed_json(const struct speed *speed, struct buf *out)
{
	buf_printf(out,
		   "\"bytes\": %" PRIu64 ", \"seconds\": %.9f, \"bytes_per_second\": %.0f, "
		   "\"page_cache_bytes\": %" PRIu64 ", \"way\": \"%s\"",
		   speed->bytes, speed->seconds, speed_of(speed), speed->cached,
		   way_of(speed).text);
}

static void add_result_json(const struct bench *bench, const struct result *result, struct buf *out)
{
	const struct engine_settings *settings = &result->trial.settings;
	const char *separator = "";

	buf_printf(out,
		   "{\"test\": \"%s\", \"io\": \"%s\", \"block_size\": %u, \"queue_depth\": %u, "
		   "\"threads\": %u, \"overlap\": %s, \"cpu_seconds\": %.6f, ",
		   operation_of(result), io_mode_names[settings->io], settings->request_size,
		   settings->queue_depth, settings->threads,
		   result->trial.sequential ? "false" : "true", result->cpu_seconds);
	add_speed_json(&result->total, out);
	buf_puts(out, ", \"targets\": [");
	for (size_t i = 0; i < bench->count; i++) {
		const struct target *target = &bench->targets[i];

		if (!result->each[i].bytes)
			continue;
		buf_printf(out, "%s{\"path\": ", separator);
		buf_add_json(out, target->path, strlen(target->path));
		buf_printf(out, ", \"device\": \"%s\", ", device_of(target).text);
		add_speed_json(&result->each[i], out);
		buf_puts(out, "}");
		separator = ", ";
	}
	buf_puts(out, "]}");
}

void report_json(const struct bench *bench, const struct tuning *tuning, struct buf *out)
{
	buf_printf(out, "{\"validated\": %s, \"results\": [", bench->validate ? "true" : "false");
	for (size_t i = 0; i < bench->results.count; i++) {
		buf_puts(out, i ? ",\n  " : "\n  ");
		add_result_json(bench, &bench->results.items[i], out);
	}
	buf_puts(out, "]");
	if (tuning) {
		buf_printf(out,
			   ",\n\"tuning\": {\"options\": \"%s\", \"bytes_per_second\": %.0f, "
			   "\"start_bytes_per_second\": %.0f, \"limit\": \"%s\", \"ceilings\": {",
			   options_of(&tuning->best).text, tuning->best_speed, tuning->start_speed,
			   limit_names[tuning->limit]);
		for (int i = 0; i < LIMIT_COUNT && tuning->ceilings[i]; i++)
			buf_printf(out, "%s\"%s\": %.0f", i ? ", " : "", limit_names[i],
				   tuning->ceilings[i]);
		buf_puts(out, "}}");
	}
	buf_puts(out, "}\n");
}
