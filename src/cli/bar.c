#include "cli/bar.h"

#include <signal.h>
#include <stdio.h>

#include "base/buf.h"

#define BAR_WIDTH 24
#define QUIET_FOR (200 * NS_PER_MS) /* quick work gets no bar */

static volatile sig_atomic_t caught;

static void note_signal(int number)
{
	caught = number;
}

int cli_caught_signal(void)
{
	return caught;
}

/* A signal that is ignored, as under nohup, stays so. */
static void handle_signals(void (*handler)(int))
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };

	for (size_t i = 0; i < COUNT_OF(numbers); i++)
		if (signal(numbers[i], handler) == SIG_IGN)
			signal(numbers[i], SIG_IGN);
}

void cli_bar_begin(struct cli_bar *bar, const char *label)
{
	*bar = (struct cli_bar){ .label = label, .started = now_ns() };
	handle_signals(note_signal);
}

int cli_bar_update(void *arg, uint64_t done, uint64_t total)
{
	static const char fill[BAR_WIDTH + 1] = "========================";
	struct cli_bar *bar = arg;
	uint64_t elapsed = now_ns() - bar->started;

	if (elapsed >= QUIET_FOR && total && isatty(STDERR_FILENO)) {
		double part = (double)MIN(done, total) / (double)total;

		fprintf(stderr, "\r%s [%-*.*s] %3.0f%%  %s of %s  %s/s\033[K", bar->label,
			BAR_WIDTH, (int)(part * BAR_WIDTH), fill, part * 100, human_size(done).text,
			human_size(total).text,
			human_size((uint64_t)((double)done * NS_PER_S / (double)elapsed)).text);
		bar->drawn = true;
	}
	return caught;
}

void cli_bar_end(struct cli_bar *bar)
{
	if (bar->drawn)
		fputs("\r\033[K", stderr);
	handle_signals(SIG_DFL);
}

int cli_run_task(const char *label, int (*run)(void *, struct progress *, struct ckptfs_error *),
		 void *arg, struct ckptfs_error *err)
{
	struct task task = { .run = run, .arg = arg };
	struct cli_bar bar;
	int rc;

	cli_bar_begin(&bar, label);
	rc = task_start(&task, err);
	if (rc == 0)
		rc = task_wait(&task, cli_bar_update, &bar, err);
	cli_bar_end(&bar);
	return rc;
}
