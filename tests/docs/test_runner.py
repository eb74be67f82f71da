"""The runner fails where a page is wrong."""

import pytest
from docs.runner import Page

from docs import pages


@pytest.fixture
def written(tmp_path):
    """written(language, text) runs a page with that block."""

    def run(language, text):
        (tmp_path / "page.md").write_text(f"# Title\n\n```{language}\n{text}\n```\n")
        page = Page(str(tmp_path / "page.md"), tmp_path, tmp_path)
        with page.cleanup:
            page.run_rest()

    return run


@pytest.mark.parametrize(
    ("language", "text", "message"),
    [
        ("sh", "true\nckptfs ls nothing\ntrue", "exited with 2"),
        ("sh", "false | cat", "exited with 1"),
        ("sh", "false && true", "exited with 1"),
        ("sh", "for it in false true; do\n  $it\ndone", "exited with 1"),
        ("console", "$ echo 1\n2", "prints"),
        ("console", "$ echo 1", "prints"),
        ("console", "$ seq 3\n...\n2", "prints"),
        ("python", "assert 1 == 2, 'wrong'", "wrong"),
        ("c", "int main(void) { int unused; }", "unused"),
        ("c", "int main(void) { return 3; }", "exited with 3"),
        ("", "ckptfs ls", "no way to run"),
    ],
)
def test_a_wrong_block_fails(written, language, text, message):
    with pytest.raises(AssertionError, match=message):
        written(language, text)


def test_commands_share_a_shell_and_output_may_be_cut_short(written):
    written("console", "$ n=\\\n100000\n$ seq $n | head -n 4\n1\n...\n4\n$ echo a b c\na ... c")
    written("sh", "cat >file <<END\nfalse\nEND\n\n# a comment\ngrep false file")


def test_commands_in_sentences_count(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("`ckptfs ls`, `ckptfs ls --all`, `ckptfs warm PATH` and `ckptfs ls\nrun`")
    assert [block.text for block in pages.code(str(path))] == ["ckptfs ls run\n"]
