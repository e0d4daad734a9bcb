"""The page of `evaluate`: one HTML file that holds its own styles, script and videos."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

from ..export.card.markdown import counted
from .results import TRUST_THE_ORDER, Results, places, unclear_rivals
from .trials import Outcome

PAGE = Path(__file__).parent / "page"


def page(results: Results, outcomes: Sequence[Outcome]) -> str:
    template = Template((PAGE / "index.html").read_text(encoding="utf-8"))
    alerts = [*results["warnings"], *(f"{one['name']} failed: {one['reason']}." for one in results["failed"])]
    if results["unfinished"]:
        alerts.append(f"The evaluation has not finished. Still to run: {', '.join(results['unfinished'])}.")
    sections = []
    if results["score"] != "none":
        sections += [_scores(results), _differences(results)]
    sections.append(_videos(results, outcomes))
    if results["model_verdict"]:
        sections.append(f"<h2>The model's own test</h2><p>{escape(results['model_verdict'])}</p>")
    return template.substitute(
        style=(PAGE / "report.css").read_text(encoding="utf-8"),
        script=(PAGE / "report.js").read_text(encoding="utf-8"),
        headline=escape(_headline(results)),
        method=escape(
            f"Each policy ran in {results['model']} from the same {counted(len(results['episodes']), 'start')}, "
            f"for up to {results['steps']} steps. {results['score_meaning']}"
        ),
        alerts="\n".join(f'<p class="alert" role="alert">{escape(alert)}</p>' for alert in alerts),
        sections="\n".join(sections),
    )


def _headline(results: Results) -> str:
    if not results["can_judge"]:
        return "This model cannot rank these policies"
    if not results["ranking"]:
        return "No policy has a result"
    best, *others = results["ranking"]
    rivals = unclear_rivals(results, best)
    if any(policy["is_control"] and policy["mean"] >= _mean(results, best) for policy in results["policies"]):
        return "No policy scores above both the idle and the random one"
    if rivals:
        return f"{best} scores highest, and is too close to call against {', '.join(rivals)}"
    return f"{best} is the best" if others else f"{best} beats the idle and the random policy"


def _mean(results: Results, name: str) -> float:
    return next(policy["mean"] for policy in results["policies"] if policy["name"] == name)


def _scores(results: Results) -> str:
    lowest = min(0, *(policy["low"] for policy in results["policies"]))
    highest = max(policy["high"] for policy in results["policies"])
    span = highest - lowest or 1
    rows = []
    for policy in results["policies"]:
        low, mean, high = (100 * (policy[key] - lowest) / span for key in ("low", "mean", "high"))
        bar = f'<i style="left:{low:.1f}%;width:{high - low:.1f}%"></i><b style="left:{mean:.1f}%"></b>'
        cells = (
            f"<td>{places(results).get(policy['name'], '')}</td>",
            f'<th scope="row">{escape(policy["name"])}</th>',
            f'<td class="number">{policy["mean"]:z.3f}</td>',
            f'<td class="number">{policy["low"]:z.3f} to {policy["high"]:z.3f}</td>',
            f'<td class="plot" aria-hidden="true"><div>{bar}</div></td>',
            f"<td>{escape(', '.join(unclear_rivals(results, policy['name'])))}</td>",
        )
        rows.append(f'<tr class="{"control" if policy["is_control"] else "policy"}">{"".join(cells)}</tr>')
    titles = "Place", "Policy", "Score", "95% interval", "", "Too close to call"
    head = "".join(f'<th scope="col">{title}</th>' for title in titles)
    advice = "The intervals cover the choice of starts, and not the model's own errors."
    if results["can_judge"]:
        advice = f"{TRUST_THE_ORDER} {advice}"
    return (
        f"<h2>Scores</h2><p>{advice}</p>"
        f'<div class="wide"><table id="scores"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody>'
        "</table></div>"
    )


def _differences(results: Results) -> str:
    names = [policy["name"] for policy in results["policies"]]
    pairs = {(pair["better"], pair["worse"]): pair for pair in results["comparisons"]}
    rows = []
    for better in names[:-1]:
        cells = [f'<th scope="row">{escape(better)}</th>']
        for worse in names[1:]:
            pair = pairs.get((better, worse))
            if pair is None:
                cells.append("<td></td>")
                continue
            kind, mark = ("clear", "+") if pair["is_clear"] else ("unclear", "≈ ")
            bounds = f"<small>{pair['low']:z.2f} to {pair['high']:z.2f}</small>"
            cells.append(f'<td class="number {kind}">{mark}{pair["mean"]:z.2f}{bounds}</td>')
        rows.append(f"<tr>{''.join(cells)}</tr>")
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in ["", *names[1:]])
    return (
        "<h2>Differences</h2><p>Each cell is the row's score less the column's on the same starts, with its 95% "
        "interval. A difference that is marked ≈ is too small to call. Each pair is tested on its own, so about one "
        "in twenty pairs of equal policies is called different.</p>"
        f'<div class="wide"><table id="differences"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody>'
        "</table></div>"
    )


def _videos(results: Results, outcomes: Sequence[Outcome]) -> str:
    videos = {outcome.name: outcome.videos for outcome in outcomes}
    count = min((len(videos[policy["name"]]) for policy in results["policies"]), default=0)
    groups = []
    for number in range(count):
        figures = []
        for policy in results["policies"]:
            caption = escape(policy["name"])
            if "scores" in policy:
                caption += f' <span class="number">{policy["scores"][number]:z.2f}</span>'
            source = base64.b64encode(videos[policy["name"]][number]).decode()
            video = f'<video muted playsinline src="data:video/mp4;base64,{source}"></video>'
            figures.append(f"<figure>{video}<figcaption>{caption}</figcaption></figure>")
        title = f"Start {number + 1}"
        if results["episodes"][number] is not None:
            title += f", from episode {results['episodes'][number]}"
        controls = '<button>Play</button><input type="range" min="0" max="1" step="any" value="0" aria-label="Time">'
        groups.append(
            f'<section class="start"><header><h3>{title}</h3>{controls}</header>'
            f'<div class="videos">{"".join(figures)}</div></section>'
        )
    if not groups:
        return ""
    return "<h2>Videos</h2>" + "\n".join(groups)
