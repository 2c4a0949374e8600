"""A Request becomes a Job. Everything that can be wrong with it is found here, before its answer starts."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from kobento.engine import limits
from kobento.engine.errors import ContextExceeded, InvalidRequest
from kobento.engine.inputs.prompts import uses_own_tools
from kobento.engine.jobs import Choice, Job
from kobento.engine.outputs.detokenizer import Detokenizer
from kobento.engine.outputs.parsers import OutputParser, ResponseTemplateParser, TextParser, ToolCallParser
from kobento.engine.requests import Request, SamplingParams, Usage
from kobento.runners import juliagpt

if TYPE_CHECKING:
    from kobento.engine.models.model import Model


def admit(model: "Model", request: Request) -> Job:
    sampling = _sampling(model, request)
    _check_sizes(model, request, sampling)
    prompts = _prompts(model, request)
    lengths = [_answer_length(model, request, prompt, sampling.max_tokens) for prompt in prompts]
    entries = sampling.n * (sum(lengths) + request.echo * sum(map(len, prompts))) * (1 + (request.logprobs or 0))
    limits.check("max_tokens", entries, limits.OUTPUT_ENTRIES, "output tokens over all choices and alternatives")

    sampling = replace(sampling, min_tokens=min(sampling.min_tokens, sampling.max_tokens))
    end_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else model.end_ids)
    job = Job(sampling, Usage(sum(map(len, prompts))), end_ids, model.context, request.logprobs, model.token_bytes)
    guided_tools = request.tools if _guides_tools(model, request) else None
    guide = model.token_bytes.guide(request.constraint, guided_tools) if request.constraint or guided_tools else None
    for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        for _ in range(sampling.n):
            parser = _parser(model, request, prompt)
            job.unfinished.append(Choice(job, len(job.unfinished), prompt, length, parser, guide and guide.copy()))
            if request.echo and request.prompts:
                given = request.prompts[number]
                job.unfinished[-1].echo(given if isinstance(given, str) else model.detokenize(prompt))
    return job


def _sampling(model: "Model", request: Request) -> SamplingParams:
    if model.is_juliagpt:
        options = juliagpt.clamp_options(request.options, model.spec.defaults, model.context, model.vocab_size)
        if request.prompts is not None and request.options.get("max_tokens") == 0:
            options["max_tokens"] = 0  # a prompt that is only scored
    else:
        options = model.generation_defaults | request.route_defaults | model.spec.defaults | request.options
    if request.prompts is None:
        options["stop"] = (*options.get("stop", ()), *model.prompter.stop)
        if options.get("max_tokens", 1) < 1:
            raise InvalidRequest("max_tokens must be at least 1.", "max_tokens")
    sampling = SamplingParams(**options)
    model.check_ids("logit_bias", list(sampling.logit_bias))
    model.check_ids("stop_token_ids", list(sampling.stop_token_ids))
    return sampling


def _check_sizes(model: "Model", request: Request, sampling: SamplingParams) -> None:
    model.check_messages(request.messages)
    limits.check("prompt", len(request.prompts or ()), limits.PROMPTS)
    limits.check("n", sampling.n * len(request.prompts or ()), limits.ALL_CHOICES, "choices over all prompts")
    if not 0 <= (request.logprobs or 0) <= limits.TOP_LOGPROBS:
        field = "top_logprobs" if request.prompts is None else "logprobs"
        raise InvalidRequest(f"{field} must be from 0 to the limit of {limits.TOP_LOGPROBS}.", field)
    if request.tools:
        limits.check("tools", len(request.tools.functions), limits.TOOLS)
        limits.check("tools", len(json.dumps(request.tools.functions)), limits.SCHEMA_CHARACTERS, "characters")
    model.check_characters("prompt", max(map(len, request.prompts or ()), default=0))


def _prompt_field(request: Request) -> str:
    return "messages" if request.prompts is None else "prompt"


def _prompts(model: "Model", request: Request) -> list[list[int]]:
    if request.prompts is None:
        prompts = [model.prompter.encode(request)]
    else:
        prompts = [model.prompter.encode_text(given) if isinstance(given, str) else given for given in request.prompts]
    if not prompts or not all(prompts):
        raise InvalidRequest(f"{_prompt_field(request)} must make at least one token.", _prompt_field(request))
    for prompt in prompts:
        model.check_ids(_prompt_field(request), prompt)
    return prompts


def _answer_length(model: "Model", request: Request, prompt: list[int], max_tokens: int) -> int:
    """A JuliaGPT's context slides, but a prompt that is scored must fit in it."""
    scored = request.echo and request.logprobs is not None
    if model.is_juliagpt and not (scored and len(prompt) > model.context):
        return max_tokens
    if len(prompt) + min(1, max_tokens) > model.context:
        raise ContextExceeded(
            f"This model's maximum context length is {model.context} tokens, but the prompt has {len(prompt)} "
            "tokens, which leaves no room for an answer. Shorten it.",
            _prompt_field(request),
        )
    return min(max_tokens, model.context - len(prompt))


def _guides_tools(model: "Model", request: Request) -> bool:
    return request.tools is not None and (request.tools.required or not uses_own_tools(model.prompter, request))


def _parser(model: "Model", request: Request, prompt: list[int]) -> OutputParser:
    continues = request.prompts is not None or request.continue_final_message or model.is_juliagpt
    detokenizer = Detokenizer(
        model.tokenizer.backend_tokenizer, model.a_word if continues or request.constraint else []
    )
    if request.tools and _guides_tools(model, request):
        return ToolCallParser(detokenizer, request.tools.required)
    if request.prompts is None and not request.constraint and (template := model.prompter.response_template):
        tools = request.tools and request.tools.functions
        response_parser = model.tokenizer.get_response_parser(template, prefix=prompt, tools=tools, token_ids=True)
        return ResponseTemplateParser(response_parser, detokenizer)
    return TextParser(detokenizer)
