"""Recognises what a graph of Dynamo's computes, and puts Stretto's operations in its place."""
