task: complete
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
doc_to_text: text
output_type: generate_until
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: [".", ","], max_gen_toks: 8, do_sample: false}
metric_list: [{metric: exact_match}]
