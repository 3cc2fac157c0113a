"""The style of most models: a reply is one text, in which markers set thoughts and calls apart."""
