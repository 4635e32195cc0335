"""Paste printed code into a job, as its user would. Whatever finds no place is an error."""

import ast
import re
from copy import deepcopy


def pasted(source, lines):
    job, printed = ast.parse(source), ast.parse("\n".join(lines))
    first_definition = next(n for n in job.body if isinstance(n, ast.FunctionDef | ast.ClassDef))
    replacements = []
    for statement in printed.body:
        comment = lines[statement.lineno - 1].partition("  # ")[2]
        if comment.startswith("in place of "):
            replacements.append((statement, comment.removeprefix("in place of ")))
        elif comment == "after the last step":
            _function(job, "main").body.append(statement)
        elif comment == "at the start of each step":
            _function(job, "before_step").body.append(statement)
        elif comment == "after each step":
            _function(job, "after_step").body.append(statement)
        elif isinstance(statement, ast.With):
            _surround_the_save(job, statement)
        elif isinstance(statement, ast.If):
            statement.body = ast.parse("load(path)").body
            _function(job, "resume").body = [statement]
        elif isinstance(statement, ast.Expr) and any(map(_is_dots, statement.value.args)):
            _add_keywords(job, statement.value, comment)
        else:
            job.body.insert(job.body.index(first_definition), statement)
    for statement, replaced in replacements:
        _replace(job, statement, replaced)
    return ast.unparse(ast.fix_missing_locations(job))


def _is_dots(node):
    return isinstance(node, ast.Constant) and node.value is ...


def _function(job, name):
    [found] = [n for n in ast.walk(job) if isinstance(n, ast.FunctionDef) and n.name == name]
    return found


def _calls(tree, name):
    return [n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) == name]


def _set_keywords(call, keywords):
    names = {each.arg for each in keywords}
    call.keywords = [*deepcopy(keywords), *(k for k in call.keywords if k.arg not in names)]


def _add_keywords(job, template, comment):
    name = ast.unparse(template.func)
    calls = _calls(job, name)
    if comment == "or async_save":
        calls += _calls(_function(job, "main"), "dcp.async_save")
    assert calls, name
    for call in calls:
        _set_keywords(call, template.keywords)


def _swap(tree, pattern, new):
    """Put `new(statement)` in place of each statement that starts like the pattern."""
    count = 0
    for body in [
        getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse")
    ]:
        for statement in list(body) if isinstance(body, list) else ():
            if re.match(pattern, ast.unparse(statement)):
                body[body.index(statement)] = new(statement)
                count += 1
    assert count, pattern


def _surround_the_save(job, block):
    def surrounded(statement):
        statement.value.args[-1] = block.items[0].optional_vars
        return ast.copy_location(ast.With(block.items, [statement]), statement)

    _swap(_function(job, "save"), r"store\(.*\bpath\)$", surrounded)


def _replace(job, statement, replaced):
    main = _function(job, "main")
    if replaced == "the second write":
        return _swap(main, r"store\(.*second_path\)$", lambda _: statement)
    call, _, follower = replaced.partition(" and ")
    if follower:
        _swap(main, re.escape(follower), lambda _: ast.Pass())
    template, calls = statement.value, _calls(main, call.partition("(")[0])
    assert calls, call
    for own in calls:
        if any(map(_is_dots, template.args)):
            own.args = [*template.args[:-1], *own.args]
        else:
            own.args = template.args
        own.func = template.func
        _set_keywords(own, template.keywords)
    return None
