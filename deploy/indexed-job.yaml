# Four ranks as a Kubernetes Indexed Job, for Kubernetes 1.29 or later. See docs/deployment.md.
#
#   kubectl create secret generic allhands --from-literal=secret="$(allhands secret)"
#   kubectl apply -f indexed-job.yaml
#
# Its variables are tested on network namespaces. No real cluster has run it.
apiVersion: v1
kind: Service
metadata:
  name: ranks
spec:
  # Headless, so that each pod has a name of its own.
  clusterIP: None
  # A rank must be found before it is ready, since it cannot be ready before the others have found it.
  publishNotReadyAddresses: true
  selector:
    job-name: allhands
---
apiVersion: batch/v1
kind: Job
metadata:
  name: allhands
spec:
  # Gives each pod JOB_COMPLETION_INDEX, which is its rank, and the host name allhands-INDEX.
  completionMode: Indexed
  # Both are ALLHANDS_SIZE: all ranks run at once.
  completions: 4
  parallelism: 4
  # A pod that is started again cannot enter a job that has formed, so none is. The limit is for each index:
  # `backoffLimit: 0` would end all pods when one is lost.
  backoffLimitPerIndex: 0
  template:
    spec:
      subdomain: ranks
      restartPolicy: Never
      # A service named allhands would otherwise add ALLHANDS_* variables of its own.
      enableServiceLinks: false
      containers:
        - name: rank
          # Yours, whose program calls allhands::join().
          image: example.invalid/program:1
          env:
            - name: ALLHANDS_SIZE
              value: "4"
            - name: ALLHANDS_RENDEZVOUS
              value: allhands-0.ranks:7400
            # Links use the same port, so a NetworkPolicy or a service mesh needs to know of no other.
            - name: ALLHANDS_PORT
              value: "7400"
            - name: ALLHANDS_SECRET_FILE
              value: /run/allhands/secret
            # Pods wait for nodes and images.
            - name: ALLHANDS_JOIN_TIMEOUT
              value: 10m
          volumeMounts:
            - name: secret
              mountPath: /run/allhands
              readOnly: true
      volumes:
        - name: secret
          secret:
            secretName: allhands
