"""The images of a chat: their files, their places among the messages, and the tokens that stand for them."""
