"""A Llama of transformers on llama.cpp, whose programs must be on the PATH."""

import json
import re
import subprocess

import gguf


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def write(model, tokenizer, path):
    """Write the model in float32, with its byte-level BPE tokenizer, which is split into words as SmolLM's is."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotation pairs neighbours, and not the two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, path, kind):
    run("llama-quantize", source, path, kind)


def measure_perplexity(path, text_file, window, windows):
    """It scores the second half of each window."""
    done = run("llama-perplexity", "-m", path, "-f", text_file, "-c", window, "--chunks", windows, "--no-escape")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def measure_speed(path, start, length, threads):
    """Return the tokens in a second: of a prompt of `length`, or of single tokens from `start` on."""
    work = ("-p", length, "-n", 0, "-r", 3) if length > 1 else ("-p", 0, "-n", 16, "-d", start)
    [result] = json.loads(run("llama-bench", "-m", path, "-t", threads, *work, "-o", "json").stdout)
    return result["avg_ts"]
