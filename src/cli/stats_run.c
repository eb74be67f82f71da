#include "cli/stats_run.h"

#include <math.h>

#include "analyze/numbers.h"
#include "cli/bar.h"
#include "cli/print.h"
#include "view/columns.h"
#include "view/summary.h"

/* A step, with all of its parts. */
struct step_row {
	const char *path;
	uint64_t bytes, nans, infs;
	size_t tensors, bad_tensors, unreadable;
	long double norm, distance;
};

struct run {
	const struct reading *like; /* the engine and options, and the run's folder */
	bool json;
	struct columns table;
	struct step_row row, farthest;
	const char *last_path; /* of the last step that was read, which stays open for the next */
	struct catalog *last;
	size_t distances;
	struct buf first_bad; /* the end of the report */
	size_t count, unreadable;
};

static void run_free(struct run *run)
{
	columns_free(&run->table);
	buf_free(&run->first_bad);
	catalog_freep(&run->last);
}

static void note_first_bad(struct run *run, const struct reading *reading)
{
	if (run->json) {
		buf_add_json(&run->first_bad, reading->path, strlen(reading->path));
		return;
	}
	buf_puts(&run->first_bad, "First in ");
	buf_add_printable(&run->first_bad, reading->path, strlen(reading->path));
	buf_puts(&run->first_bad, ". ");
	reading_add_findings(reading, &run->first_bad);
}

static void join_step(struct step_row *row, const struct reading *reading, bool is_part)
{
	row->bytes += catalog_totals(reading->catalog).bytes;
	row->tensors += reading->list.count;
	row->bad_tensors += reading->bad_tensors;
	row->nans += reading->nans;
	row->infs += reading->infs;
	if (!is_part) {
		row->norm = reading->norm;
		row->distance = reading->distance;
	}
}

static void add_figure(struct columns *table, long double figure)
{
	columns_printf(table, "%s", isnan(figure) ? "-" : number_text(figure, false).text);
}

static void add_step_row(struct run *run)
{
	const struct step_row *row = &run->row;
	struct columns *table = &run->table;

	columns_text(table, row->path, strlen(row->path));
	if (row->unreadable && !row->tensors) {
		columns_printf(table, "unreadable");
	} else {
		columns_printf(table, "%s", human_size(row->bytes).text);
		columns_printf(table, "%zu", row->tensors);
		columns_printf(table, "%zu", row->bad_tensors);
		columns_printf(table, "%" PRIu64, row->nans);
		columns_printf(table, "%" PRIu64, row->infs);
		add_figure(table, row->norm);
		add_figure(table, row->distance);
		if (row->unreadable)
			columns_printf(table, "partly unreadable");
	}
	columns_end_row(table, row->unreadable || row->bad_tensors ? ROW_BAD : ROW_PLAIN);
	run->distances += !isnan(row->distance);
	if (row->distance > run->farthest.distance)
		run->farthest = *row;
}

/* JSON leaves at once, so that a long run takes no more memory than one checkpoint. */
static int print_step_json(const struct run *run, const struct reading *reading, const char *fault,
			   struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf out = { 0 };

	buf_puts(&out, run->count ? ",\n" : "{\"checkpoints\": [\n");
	if (fault) {
		buf_puts(&out, "{\"path\": ");
		buf_add_json(&out, reading->path, strlen(reading->path));
		buf_puts(&out, ", \"error\": ");
		buf_add_json(&out, fault, strlen(fault));
		buf_puts(&out, "}");
	} else {
		reading_add_json(reading, &out);
	}
	return cli_print(&out, err);
}

/* One unreadable step, often the last of a run that crashed, does not hide the others. */
static int visit_step(struct run *run, const struct steps *steps, size_t index,
		      struct ckptfs_error *err)
{
	const struct run_item *item = &steps->items[index];
	CLEANUP(reading_free)
	struct reading reading = { run->like->engine, run->like->options, .path = item->path,
				   .before = item->is_part ? NULL : steps_before(steps, index) };
	const char *fault;

	reading.opened_before = reading.before == run->last_path ? run->last : NULL;
	fault = reading_fill(&reading, err) < 0 ? err->message : NULL;
	if (cli_caught_signal())
		return error_set(err, ECANCELED, "cancelled");
	if (!item->is_part)
		run->row = (struct step_row){ item->path, .norm = NAN, .distance = NAN };
	if (fault) {
		fprintf(stderr, "ckptfs: %s\n", fault);
		run->unreadable++;
		run->row.unreadable++;
	} else {
		join_step(&run->row, &reading, item->is_part);
		if (reading.bad_tensors && !run->first_bad.len)
			note_first_bad(run, &reading);
	}
	if (run->json)
		TRY(print_step_json(run, &reading, fault, err));
	else if (index + 1 == steps->count || !item[1].is_part)
		add_step_row(run);
	run->count++;
	if (!fault && !item->is_part) {
		catalog_freep(&run->last);
		run->last = TAKE(reading.catalog);
		run->last_path = item->path;
	}
	return 0;
}

int stats_show_run(const struct reading *like, const struct steps *steps, bool json,
		   struct ckptfs_error *err)
{
	CLEANUP(run_free)
	struct run run = { like, json,
			   .table = { .align = "lrrrrrrrl", .look = columns_look_of(stdout) } };
	CLEANUP(buf_free) struct buf out = { 0 };

	columns_heading(&run.table, "CHECKPOINT\tSIZE\tTENSORS\tBAD\tNAN\tINF\tNORM\tDISTANCE");
	for (size_t i = 0; i < steps->count; i++)
		TRY(visit_step(&run, steps, i, err));
	TRY(buf_check(&run.first_bad, err));
	if (json) {
		buf_printf(&out, "],\n\"first_bad\": %s}\n",
			   run.first_bad.len ? run.first_bad.data : "null");
	} else {
		TRY(columns_print(&run.table, &out, err));
		if (run.distances > 1 && run.farthest.path) {
			buf_puts(&out, "\nThe weights moved farthest on the way to ");
			buf_add_printable(&out, run.farthest.path, strlen(run.farthest.path));
			buf_puts(&out, ".\n");
		}
		if (run.first_bad.len || !run.unreadable)
			buf_printf(&out, "\n%s",
				   run.first_bad.len ? run.first_bad.data : "No NaN or Inf.\n");
	}
	TRY(cli_print(&out, err));
	if (run.unreadable && !run.first_bad.len)
		return error_set(err, EBADMSG, "%s: %zu of %zu checkpoints could not be read",
				 like->path, run.unreadable, run.count);
	return run.first_bad.len > 0;
}
