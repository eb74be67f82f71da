# shellcheck shell=bash disable=SC2154 # the caller sets `root`, and `work` to a temporary folder
# Runs the manual's commands for installing, but leaves the machine as it is.

quietly() {
	"$@" >"$work/log" 2>&1 || { tail -n 40 "$work/log" && return 1; }
}

# snippet PAGE TEXT: prints the block of that page that has the text.
snippet() {
	"$root/tests/docs/pages.py" "$@"
}

# follow PAGE TEXT: runs that block. `make install` needs a DESTDIR.
follow() {
	local commands

	commands=$(snippet "$@")
	quietly bash -ec "$(declare -f sudo); $commands"
}

sudo() {
	case $1 in
	apt) "$@" --simulate ;;
	ldconfig) ;;
	*) "$@" ;;
	esac
}
