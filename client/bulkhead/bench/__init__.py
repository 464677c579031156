"""`bulkhead bench`: a load test for any server that speaks OpenAI."""
