"""gpt-oss's style. A reply is several messages, and each one's header says what it is.

<|start|>assistant<|channel|>analysis<|message|>I need the weather.<|end|>
<|start|>assistant<|channel|>commentary<|message|>I will look it up.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}<|call|>
<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Rain<|end|>
<|start|>assistant<|channel|>final<|message|>It is raining.<|return|>

No newline stands between them. The format is defined in https://github.com/openai/harmony.
"""
